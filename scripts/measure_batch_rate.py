"""Images a second of `onediff-sd batch`, beside a loop that only generates. It takes the command's flags.

Give it prompts of one size with no LoRAs, and a new --output. An untimed pass compiles first.
"""

import argparse
import contextlib
import time

from onediff_sd.batch import job
from onediff_sd.batch.in_process import InProcess
from onediff_sd.batch.rows import batches, sized
from onediff_sd.batch.worker import Worker
from onediff_sd.cli import batch, flags, prompt_file


def main(args: argparse.Namespace) -> None:
    rows, worker = prompt_file.read(args.prompts, args), Worker(flags.model_options(args))
    model = worker.describe(())
    rows = sized(rows, model.height, model.width)
    for _ in range(2):
        began = time.perf_counter()
        for together in batches(rows, args.batch_size):
            worker.generate(together)
    print(f"generating alone: {len(rows) / (time.perf_counter() - began):.2f} images/s")
    done = job.run(args.prompts, rows, args.output, args.batch_size, contextlib.nullcontext(InProcess(worker)))
    print(f"batch: {done.generated / done.seconds:.2f} images/s, {done.failed} failed")


if __name__ == "__main__":
    batch.add_arguments(parser := argparse.ArgumentParser(description=__doc__))
    main(parser.parse_args())
