"""``mmext split``: cutting large images and their labels into tiles."""
