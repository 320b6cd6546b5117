"""A module for each command, with its ``SUMMARY``, ``add_arguments(parser)`` and ``run(args)``.

All of them are imported to show ``--help``, so none imports torch before ``run``.
"""
