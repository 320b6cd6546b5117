"""``mmext convert``: writing a data set again, with its labels in another format."""
