"""The base of every error that a user can put right."""


class StraywatchError(Exception):
    """Its message is one line that names the cause. Commands print it without a traceback."""
