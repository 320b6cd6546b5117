"""Writing, reading and resuming checkpoints."""
