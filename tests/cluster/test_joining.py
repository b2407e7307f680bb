"""What is refused before Ray is imported. tests/on_ray has the rest."""

import socket
import sys

import pytest

from onediff_sd import OneDiffError
from onediff_sd.cluster import joining


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:10001", "127.0.0.1", "127.0.0.1:70000"])
def test_an_address_of_another_form_is_refused(address):
    with pytest.raises(OneDiffError, match="takes HOST:PORT or auto"), joining.joined(address):
        pass


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:10001"])
def test_so_is_the_address_that_auto_would_take_from_the_environment(monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(OneDiffError, match="RAY_ADDRESS takes HOST:PORT or auto"), joining.joined("auto"):
        pass


def test_a_dead_address_is_refused():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(OneDiffError, match=f"No Ray cluster answers at {address}"), joining.joined(address):
            pass


@pytest.mark.parametrize(("gpus", "device"), [(2, None), (0, "cuda")])
def test_more_workers_than_gpus_are_refused(monkeypatch, gpus, device):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    with pytest.raises(OneDiffError, match=f"sees {gpus}, not 3"), joining.private(3, device):
        pass
