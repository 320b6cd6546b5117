"""The same as ``mmext replay``."""

import sys

from mmext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["replay", *sys.argv[1:]]))
