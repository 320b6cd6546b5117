"""The commands that run a config from start to end: train, test and demo."""
