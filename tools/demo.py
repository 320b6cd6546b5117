"""The same as ``mmext demo``."""

import sys

from mmext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["demo", *sys.argv[1:]]))
