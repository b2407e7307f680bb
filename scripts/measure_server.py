"""What `onediff-sd serve` adds to `Engine` and to `batch`: `python scripts/measure_server.py sdxl`.

A server process on loopback compiles the model, and this process loads its graph files. The GPU holds both at once.
"""

import argparse
import contextlib
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from onediff_sd.batch import job
from onediff_sd.batch.in_process import InProcess
from onediff_sd.batch.rows import read_rows
from onediff_sd.bench.images import packed_job
from onediff_sd.bench.plan import UNETS, Plan
from onediff_sd.bench.subjects import PROMPT
from onediff_sd.bench.timing import seconds
from onediff_sd.cli.console import showing_progress
from onediff_sd.generation.engine import Engine
from onediff_sd.generation.model_options import ModelOptions
from onediff_sd.generation.request import Request
from onediff_sd.serve.config import KEY_VARIABLE

HOST = "127.0.0.1"
BATCH_SIZE = 4  # the default of both commands
CLIENTS = 16


def main(args: argparse.Namespace, folder: Path) -> None:
    model = args.model
    if model in UNETS:
        packed_job(model, Plan(tiny=args.tiny), folder, groups=())  # with no rows to time, it only packs
        model = str(folder / "packed")
    prompts = folder / "prompts.txt"
    prompts.write_text("".join(f"{PROMPT}, number {index}\n" for index in range(args.images)))
    rows = read_rows(prompts, {"steps": args.steps})
    requests = [row.request for row in rows]
    options = ModelOptions(model, graph_dir=folder / "graphs")

    with serving(options) as (server, port):
        worker = InProcess(options)  # while the server compiles
        wait_until_healthy(server, port)
        worker.engine.load_graphs()
        levels = batch_differences(worker.engine, requests[:BATCH_SIZE])  # which warms up both batch sizes
        print(f"Levels between an image in a batch of four and alone: mean {levels.mean():.2f}, largest {levels.max()}")

        engine_ms, added_ms = lone_requests(worker.engine, port, requests[0], args.rounds)
        low, median, high = statistics.quantiles(added_ms, method="inclusive")
        print(f"Engine, without encoding: {statistics.median(engine_ms):.1f} ms")
        print(f"What a lone request adds, as JPEG at quality 100: {median:.1f} ms (quartiles {low:.1f}, {high:.1f})")

        served_rate = len(requests) / seconds(worker.engine.device, lambda: many_clients(port, requests))
        print(f"Images a second for {CLIENTS} clients, as PNG: {served_rate:.2f}")

    done = job.run(prompts, rows, folder / "images", BATCH_SIZE, contextlib.nullcontext(worker))
    batch_rate = done.generated / done.seconds
    print(f"The same, against batch: {served_rate / batch_rate:.0%} of {batch_rate:.2f}")


@contextlib.contextmanager
def serving(options: ModelOptions) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    flags = [f"--model={options.model}", f"--port={port}", f"--graph_dir={options.graph_dir}", "--save_graph"]
    command = [sys.executable, "-m", "onediff_sd", "serve", *flags]
    with subprocess.Popen(command, env=os.environ | {KEY_VARIABLE: ""}) as server:
        try:
            yield server, port
        finally:
            server.kill()


def wait_until_healthy(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with contextlib.suppress(ConnectionError):
            return call(port, "GET", "/health")
        time.sleep(0.2)
    sys.exit("The server did not start.")


def batch_differences(engine: Engine, requests: list[Request]) -> np.ndarray:
    together = np.array([image for (image,) in engine.generate_batch(requests)], dtype=int)
    alone = np.array([engine.generate(request)[0] for request in requests], dtype=int)
    return np.abs(together - alone)


def lone_requests(engine: Engine, port: int, request: Request, rounds: int) -> tuple[list[float], list[float]]:
    """For each round, the ms of `Engine`, and those that the server adds.

    A GPU at its power limit drifts by several ms, so the two are timed in pairs, and take turns to go first.
    """
    calls = {"engine": lambda: engine.generate(request), "server": lambda: post(port, request, "jpeg")}
    calls["server"]()  # starts the encoder's threads
    engine_ms = []
    added_ms = []
    for index in range(rounds):
        ms = {name: 1e3 * seconds(engine.device, calls[name]) for name in sorted(calls, reverse=index % 2 == 1)}
        engine_ms.append(ms["engine"])
        added_ms.append(ms["server"] - ms["engine"])
    return engine_ms, added_ms


def many_clients(port: int, requests: list[Request]) -> None:
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(lambda request: post(port, request, "png"), requests))


def post(port: int, request: Request, output_format: str) -> None:
    body = {"prompt": request.prompt, "steps": request.steps, "seed": request.seed, "output_format": output_format}
    call(port, "POST", "/v1/images/generations", json.dumps(body))


def call(port: int, method: str, path: str, body: str | None = None) -> None:
    """From connecting to the reply's last byte."""
    with contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection:
        connection.request(method, path, body)
        response = connection.getresponse()
        contents = response.read()
    if response.status != 200:
        raise ConnectionError(f"The server answered {response.status}: {contents.decode()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a calibrated or packed folder, demo, or with random weights sd15 or sdxl")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=16, help="of one image from Engine and one from the server")
    parser.add_argument("--images", type=int, default=32, help="for the clients together, and for batch")
    parser.add_argument("--tiny", action="store_true", help="a small sd15 or sdxl, to try this on a CPU")
    with tempfile.TemporaryDirectory() as temporary, showing_progress():
        main(parser.parse_args(), Path(temporary))
