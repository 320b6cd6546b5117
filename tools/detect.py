"""The same as ``mmext detect``."""

import sys

from mmext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["detect", *sys.argv[1:]]))
