import re

from tests.cli.common import ROOT, python


def test_it_prints_its_five_figures():
    flags = ["--tiny", "--steps", 1, "--rounds", 2, "--images", 4]
    printed = python(ROOT / "scripts" / "measure_server.py", "sd15", *flags).stdout
    labels = re.findall(r"^(\w+).*: \D*\d", printed, re.M)
    assert labels == ["Levels", "Engine", "What", "Images", "The"]
