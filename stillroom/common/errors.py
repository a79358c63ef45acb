"""Errors that users see as one message, without a traceback."""


class UserError(Exception):
    """An error in the recipe or the input. The command exits with status 2."""


class RunError(Exception):
    """The run failed for a known reason. The command exits with status 1."""


class NonRetryableError(RunError):
    """A failure that running the same command would reproduce."""
