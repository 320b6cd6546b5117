"""``mmext compare``: the same batches, weights and random draws in two set-ups."""
