"""Feature alignment, RiRoIAlign, chamfer distance, focal loss and soft NMS."""
