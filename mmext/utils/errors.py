"""The error that commands print as one message."""


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy.

    A command prints it as one message, with no traceback.
    """
