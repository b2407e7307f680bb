"""Describe a graph file or a calibration file, or with no path, what works on this machine."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", type=Path, metavar="PATH", help="a graph file or a calibration file")


def run(args: argparse.Namespace) -> None:
    from onediff_sd.cli.inspection import describe_file, describe_machine

    description = describe_file(args.path) if args.path else describe_machine()
    width = max(map(len, description)) + 2
    for label, text in description.items():
        print(label.ljust(width) + text.replace("\n", "\n" + " " * width))
