"""The command line. A command only reads its flags and calls a function of :mod:`mmext.apis`."""
