"""What all hooks share: sampling, watching a step, the journal, and their order."""
