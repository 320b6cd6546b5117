"""What makes a run repeat, survive a kill, and score the same on any number of processes."""
