"""A module for each label format. Importing one registers it in ``LABEL_FORMATS``."""

from . import coco, dota, hrsc, voc, yolo  # noqa: F401
