"""The specs that are too long to stand in their operator's module, and what specs share."""
