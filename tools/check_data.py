"""The same as ``mmext check-data``."""

import sys

from mmext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["check-data", *sys.argv[1:]]))
