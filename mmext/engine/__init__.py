"""What a run is made of: its config, runner, loops, checkpoints, random state and ranks."""
