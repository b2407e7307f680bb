import pytest

from onediff_sd.cli import COMMANDS
from tests.cli.common import python


def test_help_lists_the_commands_without_importing_torch():
    done = python("-X", "importtime", "-m", "onediff_sd", "--help")
    assert all(name in done.stdout for name in COMMANDS)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(command, name):
    done = command(name, "--help")
    assert done.returncode == 0
    assert f"usage: onediff-sd {name}" in done.stdout


@pytest.mark.parametrize("arguments", [[], ["paint"]])
def test_a_missing_or_unknown_command_is_one_line_that_lists_them(command, arguments):
    done = command(*arguments)
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1
    assert "generate" in done.stderr
