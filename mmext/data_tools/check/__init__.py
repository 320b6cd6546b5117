"""The parts of ``mmext check-data``, and of the quick check that training runs first."""
