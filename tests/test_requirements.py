"""What pyproject.toml allows is what CI runs, and can be installed on each system."""

from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

tomllib = pytest.importorskip("tomllib", reason="it came with Python 3.11")

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def requirements(system="linux", machine="x86_64", extra="lora"):
    """Those of the main job and of one extra, by name."""
    listed = map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra])
    environment = {"sys_platform": system, "platform_machine": machine}
    return {each.name: each for each in listed if not each.marker or each.marker.evaluate(environment)}


def pins(name):
    lines = (ROOT / name).read_text(encoding="utf-8").splitlines()
    pairs = [line.split("==") for line in lines if not line.startswith("#")]
    return {package: Version(version) for package, version in pairs}


def minimum(requirement):
    (version,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
    return Version(version)


def test_the_oldest_pins_are_the_minimums():
    needed = requirements() | {"triton": requirements(extra="test")["triton"]}
    minimums = {name: minimum(requirement) for name, requirement in needed.items()}
    assert pins("requirements-oldest.txt") == minimums


def test_the_newest_pins_are_allowed():
    allowed = requirements(extra="test")
    newest = pins("requirements-newest.txt")
    assert newest.keys() >= {"diffusers", "torch", "transformers", "triton"}
    assert [name for name, version in newest.items() if version not in allowed[name].specifier] == []


@pytest.mark.parametrize(
    ("system", "machine", "expected"),
    [
        ("linux", "x86_64", []),
        ("win32", "AMD64", ["triton-windows"]),
        ("win32", "ARM64", []),
        ("darwin", "arm64", []),
    ],
)
def test_triton_is_asked_for_only_where_it_has_wheels_and_pytorch_brings_none(system, machine, expected):
    assert [name for name in requirements(system, machine) if "triton" in name] == expected
