"""`onediff-sd generate`, under the name that OneDiff gives it."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for a checkout that is not installed

from onediff_sd.cli import main

sys.exit(main(["generate", *sys.argv[1:]]))
