"""Eight clients inside the namespace, until the file `enough` exists. Each answer adds a line to `answers`."""

import hashlib
import itertools
import json
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MOST_REQUESTS = 500  # of each client
SECONDS = 300


def call(url, body=None):
    try:
        with urllib.request.urlopen(url, body and json.dumps(body).encode(), timeout=120) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def client(root, seed):
    deadline = time.monotonic() + SECONDS
    for _ in range(MOST_REQUESTS):
        status, reply = call(f"{root}/v1/images/generations", {"prompt": "a", "seed": seed, "steps": 4})
        image = hashlib.sha256(reply["data"][0]["b64_json"].encode()).hexdigest() if status == 200 else "none"
        with Path("answers").open("a") as file:
            file.write(f"{status} {seed} {image}\n")
        if Path("enough").exists() or time.monotonic() > deadline:
            return


if __name__ == "__main__":
    root = f"http://127.0.0.1:{sys.argv[1]}"
    assert call(f"{root}/health")[0] == 200
    status, reply = call(f"{root}/v1/images/generations", {"prompt": "a", "loras": [{"name": "foreign"}]})
    assert (status, reply["error"]["message"][:41]) == (400, "The LoRA foreign.safetensors does not fit"), reply
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(client, itertools.repeat(root), range(8)))
