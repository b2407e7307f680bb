"""The `onediff-sd` command.

Each subcommand is a file here. Its docstring is its help, `add_arguments(parser)` declares its flags, and `run(args)`
does its job. It imports PyTorch only inside `run`, so that `--help` and bad flags are answered at once.
"""

import argparse
import gc
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from onediff_sd.cli.console import showing_progress
from onediff_sd.errors import OneDiffError
from onediff_sd.utils.memory import explaining_out_of_memory

COMMANDS = ("generate", "quantize", "bench", "inspect", "export", "batch", "serve", "tune")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with showing_progress(), explaining_out_of_memory():
            args.run(args)
    except OneDiffError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        if error.filename is None:
            raise
        print(f"error: Cannot use {error.filename}: {error.strerror}.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        gc.unfreeze()  # what `starting` froze may be the caller's, and Triton reports its own as leaked at exit
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="onediff-sd", description="8-bit, compiled Stable Diffusion with OneDiff's interface.")
    commands = parser.add_subparsers(title="commands", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser
