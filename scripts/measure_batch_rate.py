"""Images a second of `onediff-sd batch`, beside a loop that only generates. It takes the command's flags.

Give it prompts of one size with no LoRAs, and a new --output. An untimed pass compiles first.
"""

import argparse
import contextlib
import time

from onediff_sd.batch import job
from onediff_sd.batch.in_process import InProcess
from onediff_sd.batch.rows import batches, read_rows
from onediff_sd.cli import batch, flags


def main(args: argparse.Namespace) -> None:
    rows = read_rows(args.prompts, flags.request_fields(args), args.ignore_fields)
    worker = InProcess(flags.model_options(args))
    for _ in range(2):
        began = time.perf_counter()
        for together in batches(rows, args.batch_size):
            worker.generate(together)
    print(f"generating alone: {len(rows) / (time.perf_counter() - began):.2f} images/s")
    done = job.run(args.prompts, rows, args.output, args.batch_size, contextlib.nullcontext(worker))
    print(f"batch: {done.generated / done.seconds:.2f} images/s, {done.failed} failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    batch.add_arguments(parser)
    main(parser.parse_args())
