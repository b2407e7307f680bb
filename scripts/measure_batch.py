"""What a long prompts file costs `onediff-sd batch` before it generates: `python scripts/measure_batch.py 100000`.

The model is left out, since loading it takes the same time for any number of rows. Empty files stand for images.
"""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

from onediff_sd.batch import job
from onediff_sd.batch.rows import read_rows
from onediff_sd.cli import batch, flags


def report(what: str, args: argparse.Namespace, before_mb: float) -> None:
    began = time.perf_counter()
    began_on_cpu = time.process_time()

    def generate_all(*_: object) -> None:
        seconds = time.perf_counter() - began
        on_cpu = time.process_time() - began_on_cpu
        print(f"{what}: {seconds:.1f} s, {on_cpu:.1f} s of it on the CPU, {resident_mb() - before_mb:.0f} MB")

    workers = SimpleNamespace(settings=dict, resolve=list, generate_all=generate_all)
    rows = read_rows(args.prompts, flags.request_fields(args))
    job.run(args.prompts, rows, args.output, args.batch_size, contextlib.nullcontext(workers))


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 2**20


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        parser = argparse.ArgumentParser()
        batch.add_arguments(parser)
        args = parser.parse_args(["--model", "none", "--prompts", f"{folder}/rows.jsonl", "--output", f"{folder}/out"])
        with args.prompts.open("w") as file:
            for number in range(count):
                prompt = f"a photo of astronaut {number} riding a horse on mars, at dusk, in fine detail"
                print(json.dumps({"prompt": prompt, "seed": number, "size": 512 + 64 * (number % 5)}), file=file)
        before = resident_mb()
        report("start", args, before)
        for number in range(1, count):
            Path(args.output, f"{number:06}.png").touch()
        report("resume, with one row left", args, before)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int)
    main(parser.parse_args().rows)
