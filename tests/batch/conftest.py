from tests.cli.conftest import command, in_an_empty_folder  # noqa: F401
