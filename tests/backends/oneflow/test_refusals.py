import sys

import pytest
import torch

import onediff_sd as od
from onediff_sd.backends import oneflow


def compile_a_layer():
    return od.oneflow_compile(torch.nn.Linear(2, 2), backend="oneflow")


def test_another_python_is_named(monkeypatch):
    monkeypatch.setattr(oneflow, "PYTHON", (3, 9))
    with pytest.raises(od.OneDiffError, match=rf"needs Python 3\.9, and this is 3\.{sys.version_info.minor}\b"):
        compile_a_layer()


def test_a_missing_package_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(oneflow, "PYTHON", sys.version_info[:2])
    monkeypatch.setitem(sys.modules, "oneflow", None)
    with pytest.raises(od.OneDiffError, match=r'pip install "\.\[oneflow\]"'):
        compile_a_layer()


def test_only_gpus_that_it_has_code_for_are_taken(monkeypatch):
    gpus = [(6, 0), (8, 9), (5, 2), (9, 0), (12, 0)]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: gpus[device.index])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Card")
    for index in (0, 1):
        oneflow.check_device(torch.device("cuda", index))
    for index, name in enumerate(["sm_52", "sm_90", "sm_120"], 2):
        with pytest.raises(od.OneDiffError, match=rf"no code for the Card \({name}\)"):
            oneflow.check_device(torch.device("cuda", index))
    with pytest.raises(od.OneDiffError, match="cannot run on meta"):
        oneflow.check_device(torch.device("meta"))
