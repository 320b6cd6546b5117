"""``ModelAccuracyHook``: whether a detector is learning, and if not, why."""
