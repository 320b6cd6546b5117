"""``OpAccuracyHook``'s search for the origin of a NaN in the loss or the gradients."""
