from onediff_sd.cli import run_and_exit

run_and_exit()
