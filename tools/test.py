"""The same as ``mmext test``."""

import sys

from mmext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
