"""``OpAccuracyHook``: holding sampled calls to their references, and replaying those that fail."""
