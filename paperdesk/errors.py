"""Errors that the command line reports in one message, without a traceback."""


class PaperdeskError(Exception):
    """A check or an operation failed."""

    exit_code = 1


class InputError(PaperdeskError):
    """A setting, an argument or a file is invalid."""

    exit_code = 2


class SourceUnavailableError(PaperdeskError):
    """A price source returned no usable response. A retry may succeed."""
