"""The `onediff-sd` command.

Each subcommand is a file here. Its docstring is its help, `add_arguments(parser)` declares its flags, and `run(args)`
does its job. It imports PyTorch only inside `run`, so that `--help` and bad flags are answered at once.
"""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

from tqdm import tqdm

from onediff_sd.errors import OneDiffError, log

COMMANDS = ("generate", "quantize")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    handler = _AboveProgressBars()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    logging.getLogger("transformers.utils.import_utils").setLevel(logging.ERROR)  # it misses torchvision; we do not
    try:
        args.run(args)
    except OneDiffError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)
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
