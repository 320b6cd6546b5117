"""A trained model on images of any size: tiles, their seams, and the files of results."""
