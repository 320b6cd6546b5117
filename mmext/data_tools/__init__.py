"""The commands that work on a user's data set before training."""
