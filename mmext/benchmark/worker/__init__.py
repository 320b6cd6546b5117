"""What runs in a peer's process, where mmext is not installed. It imports nothing of mmext's."""
