"""The same as ``mmext compare``."""

import sys

from mmext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["compare", *sys.argv[1:]]))
