"""``OpProfilerHook``: where the time of an iteration goes."""
