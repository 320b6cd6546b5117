"""The same as ``mmext report``."""

import sys

from mmext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["report", *sys.argv[1:]]))
