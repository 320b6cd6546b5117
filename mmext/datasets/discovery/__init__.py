"""Finding a data set's splits, the label file of each image, and its classes."""
