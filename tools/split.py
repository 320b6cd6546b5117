"""The same as ``mmext split``."""

import sys

from mmext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["split", *sys.argv[1:]]))
