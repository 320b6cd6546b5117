"""The same as ``mmext selfcheck``."""

import sys

from mmext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["selfcheck", *sys.argv[1:]]))
