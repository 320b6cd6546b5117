"""``OpAccuracyHook``: checking sampled calls against their references, and replaying failures."""
