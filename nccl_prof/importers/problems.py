"""The errors that an importer raises for a log that it cannot read."""

from nccl_base.errors import Error


class UnreadableError(Error):
    """A file cannot be read. If other files can be, this one is left out with a note."""


class DamagedError(UnreadableError):
    """The file is cut off or broken. A reader may keep what came before the damage."""


class RefusedError(UnreadableError):
    """The file is past a limit, or would run code. None of it is used."""
