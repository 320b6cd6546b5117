"""Reading from disk: text files, images, and the entries of a folder."""
