"""A reader for each label format. They give :class:`LabelFile`, whose classes are still words."""
