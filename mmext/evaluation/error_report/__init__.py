"""The report of ``mmext test`` on where a model goes wrong."""
