import sys

from onediff_sd.cli import main

sys.exit(main())
