"""Where the real images and labels are, which are not in the repository."""

import os
from pathlib import Path

# Read on import, since each test runs without the variable.
DATA = Path(os.environ.get("MMEXT_DATA") or Path(__file__).resolve().parents[3] / "shared/data")
DATA = DATA.resolve()
