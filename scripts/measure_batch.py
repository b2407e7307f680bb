"""What a long prompts file costs `onediff-sd batch` before it generates: `python scripts/measure_batch.py 100000`.

The model is left out, since loading it takes the same time for any number of rows. Empty files stand for images.
"""

import argparse
import contextlib
import json
import resource
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from onediff_sd.batch import job
from onediff_sd.batch.worker import Model
from onediff_sd.cli import batch, prompt_file


def report(what: str, args: argparse.Namespace) -> None:
    began, cpu = time.perf_counter(), time.process_time()

    def generate(*_: object) -> None:
        print(f"{what}: {time.perf_counter() - began:.1f} s, {time.process_time() - cpu:.1f} s of it on the CPU")

    engine = SimpleNamespace(describe=lambda _: Model({}, 512, 512, {}), generate=generate)
    rows = prompt_file.read(args.prompts, args)
    job.run(args.prompts, rows, args.output, args.batch_size, contextlib.nullcontext(engine))


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        batch.add_arguments(parser := argparse.ArgumentParser())
        args = parser.parse_args(["--model", "none", "--prompts", f"{folder}/rows.jsonl", "--output", f"{folder}/out"])
        with args.prompts.open("w") as file:
            for number in range(count):
                prompt = f"a photo of astronaut {number} riding a horse on mars, at dusk, in fine detail"
                print(json.dumps({"prompt": prompt, "seed": number, "size": 512 + 64 * (number % 5)}), file=file)
        before = peak_mb()
        report("start", args)
        for number in range(1, count):
            Path(args.output, f"{number:06}.png").touch()
        report("resume, with one row left", args)
        print(f"peak memory: {peak_mb() - before:.0f} MB more")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int)
    main(parser.parse_args().rows)
