"""The error that commands print as one message."""


class UserError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""
