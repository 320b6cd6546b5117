"""A regular package, so that the `tests` that some wheels install cannot hide it."""
