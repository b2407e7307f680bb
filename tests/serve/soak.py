"""`make soak-serve`: 2,000 mixed requests from 32 clients, against a compiled tiny model at one step.

Every image must be the one that its request gets alone, no answer may be a 5xx, and memory must be flat.
"""

import base64
import collections
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from PIL import Image

from tests.serve.common import EDITS, GENERATIONS, TINY, distance, file_of, started, write_tiny_model

CLIENTS = 32
ROUNDS = 8
REQUESTS_PER_ROUND = 250
MOST_GROWTH_MB = 30  # over the second half
UPLOAD = base64.b64encode(file_of(Image.radial_gradient("L").resize((64, 64)))).decode()
KINDS = [
    {},
    {"n": 2},
    {"size": "96x64"},
    {"loras": [{"name": "ink"}]},
    {"loras": [{"name": "ink", "scale": 0.5}, {"name": "oil"}]},
    {"image": UPLOAD, "strength": 1},
]
GOOD = [
    (EDITS if "image" in kind else GENERATIONS, {"prompt": f"a star {seed}", "seed": 100 * index + 2 * seed, **kind})
    for index, kind in enumerate(KINDS)
    for seed in range(16)
]
BAD = [
    b"{",
    {"prompt": 7},
    {"prompt": "a", "size": "8192x8192"},
    {"prompt": "a", "image": UPLOAD[:200]},
    {"prompt": "z " * 3000},
    *({"prompt": "a", "loras": [{"name": name}]} for name in ("foreign", "cut", "../ink")),
]


def one_request(server, alone, number):
    """What it was, and for an image how far it is from the one that it should be."""
    dice = random.Random(number)
    (kind,) = dice.choices(["good", "new size", "bad", "gone"], [70, 5, 15, 10])
    index = dice.randrange(len(GOOD))
    if kind == "bad":
        assert server.call(GENERATIONS, dice.choice(BAD)).status == 400
    elif kind == "gone":
        connection = server.send(*GOOD[index])
        time.sleep(dice.random())
        connection.close()
    elif kind == "new size":
        width, height = (8 * dice.randint(8, 24) for _ in range(2))
        assert server.generate(width=width, height=height).images[0].size == (width, height)
    else:
        return kind, max(distance(*pair) for pair in zip(server.call(*GOOD[index]).images, alone[index], strict=True))
    return kind, 0


def soak(server):
    alone = [[image.copy() for image in server.call(*request).images] for request in GOOD]
    assert len({image.tobytes() for images in alone for image in images}) == sum(map(len, alone))
    # On the CPU, oneDNN keeps its last 1,024 kernels, which is some 70 sizes. Memory is judged once that cache is full.
    for height in range(64, 200, 8):
        for width in range(200, 264, 8):
            assert server.generate(width=width, height=height).status == 200
    results = []
    megabytes = []
    with ThreadPoolExecutor(CLIENTS) as clients:
        for _ in range(ROUNDS):
            numbers = range(len(results), len(results) + REQUESTS_PER_ROUND)
            results += clients.map(lambda number: one_request(server, alone, number), numbers)
            megabytes.append(psutil.Process(server.process.pid).memory_info().rss // 10**6)
            print(f"{len(results)} requests, {megabytes[-1]} MB resident", flush=True)

    furthest = max(levels for _, levels in results)
    print(dict(collections.Counter(kind for kind, _ in results)), f"at most {furthest} levels from the image alone")
    metrics = server.call("/metrics").text.splitlines()
    shown = ("onediff_requests_total", "onediff_batch_size_bucket", "onediff_captures_total")
    print(*(line for line in metrics if line.startswith(shown)), sep="\n")
    assert furthest <= 1
    assert not any('status="5' in line for line in metrics)
    assert megabytes[-1] - megabytes[ROUNDS // 2 - 1] <= MOST_GROWTH_MB


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(Path(folder))
        with started(folder, *TINY) as server:
            server.wait_until_ready()
            soak(server)
