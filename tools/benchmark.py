"""The same as ``mmext benchmark``."""

import sys

from mmext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["benchmark", *sys.argv[1:]]))
