"""The same as ``mmext convert``."""

import sys

from mmext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
