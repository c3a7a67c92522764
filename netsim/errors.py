"""The exceptions that the command line reports as a message, without a traceback."""


class InputError(ValueError):
    """A scenario key, input file or plug-in is invalid. The message names it and the cause.

    The command line exits with status 2.
    """


class RunError(RuntimeError):
    """A run cannot continue, for example because the disk is full.

    The command line exits with status 1.
    """
