"""The operators on polygons and sets of points."""
