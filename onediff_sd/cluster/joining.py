"""Joins a Ray cluster, or starts one that keeps to this machine. Ray reads its switches as it is imported."""

import contextlib
import logging
import os
import re
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path

import torch

from onediff_sd.errors import OneDiffError

RELEASE = "2.61"  # what `private` switches off is true of this one; `make test-ray` checks another
LIBRARIES = {"data": "pyarrow", "serve": "aiohttp_cors"}  # for each, a package that only its extra installs
# Under `uv run`, Ray would upload the working directory, images and all, and each worker would install packages.
WITHOUT_UV = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
PRIVATE = WITHOUT_UV | {
    # Despite its name: Ray then listens on loopback, and does not look for the machine's address by a route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",  # also stops Ray Data from asking a Prometheus
    "RAY_AUTH_MODE": "token",  # the machine's other users can reach loopback too
}


@contextlib.contextmanager
def connected(library: str, address: str | None, workers: int | None, device: str | None) -> Iterator[None]:
    """To the cluster at `address`, or else to a new one. `library` is the part of Ray that is needed."""
    check_installed(library)
    if device not in (None, "cpu", "cuda"):
        raise OneDiffError("Ray gives each worker its GPU: leave out --device, and choose with CUDA_VISIBLE_DEVICES.")
    with joined(address) if address else private(workers or 1, device):
        import ray

        try:
            yield
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            message = str(cause) if isinstance(cause, OneDiffError) else f"Ray could not run the job: {error}"
            raise OneDiffError(message) from error


def check_installed(library: str) -> None:
    is_present = util.find_spec("ray") and util.find_spec(LIBRARIES[library])
    if not (is_present and metadata.version("ray").startswith(f"{RELEASE}.")):
        raise OneDiffError(
            f"--workers and --ray_address need Ray {library.title()} {RELEASE}: "
            f'run `pip install "ray[{library}]=={RELEASE}.*"`, or `pip install ".[ray]"` in a checkout.'
        )


@contextlib.contextmanager
def private(workers: int, device: str | None) -> Iterator[None]:
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    if workers > gpus and (gpus or device == "cuda"):
        raise OneDiffError(f"Each worker needs a GPU of its own, and PyTorch sees {gpus}, not {workers}.")
    os.environ.update(PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32), PYTHONUSERBASE=site.getuserbase())
    os.environ.pop("RAY_ADDRESS", None)  # the new cluster's own processes would follow it
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // workers)))
    import ray

    # Even with reports and the dashboard off, Ray asks the clouds' metadata servers where it is, unless it finds this
    # file in the home folder. So its daemons get a home of their own, and only the workers get the user's.
    with tempfile.TemporaryDirectory() as stand_in:
        Path(stand_in, "ray_bootstrap_config.yaml").write_text("{}")
        home = str(Path.home())
        os.environ["HOME"] = stand_in
        try:
            context = ray.init(
                "local",
                num_cpus=workers,
                num_gpus=gpus,
                resources={"TPU": 0},  # or what looks like a TPU is looked up on Google's metadata server
                include_dashboard=False,
                runtime_env={"env_vars": {"HOME": home}},
                logging_level=logging.WARNING,
            )
        except Exception as error:  # a node that is slow to start raises the base class
            raise OneDiffError(f"Cannot start Ray: {error}") from error
        finally:
            os.environ["HOME"] = home
        with context:
            yield


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    source = "--ray_address"
    if address == "auto" and os.environ.get("RAY_ADDRESS"):  # Ray would take it unchecked
        source = "RAY_ADDRESS"
        address = os.environ[source]
    if address != "auto":
        _check_answers(address, source)
    os.environ.update(WITHOUT_UV)
    import ray

    try:
        context = ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise OneDiffError(f"Cannot join the Ray cluster at {address}: {error}") from error
    with context:
        yield


def _check_answers(address: str, source: str) -> None:
    """Ray would try a dead address for many minutes, and would take `local` to start a Ray open to the network."""
    parts = re.fullmatch(r"\[?([\w.:-]+)]?:([0-9]{1,5})", address)
    if not parts or int(parts[2]) > 65535:
        raise OneDiffError(f"{source} takes HOST:PORT or auto, on a node of the cluster, and not {address}.")
    try:
        socket.create_connection((parts[1], int(parts[2])), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise OneDiffError(f"No Ray cluster answers at {address}: {error}. Give its head's address.") from error
