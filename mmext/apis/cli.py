"""``python -m mmext.apis.cli``, for launchers such as torchrun. See :mod:`mmext.cli`."""

import sys

from mmext.cli.main import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
