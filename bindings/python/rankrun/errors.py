"""What the package raises."""

from __future__ import annotations

import builtins


class Error(Exception):
    """A call of this package failed. `ranks` are those that the failure is about, if it is about any."""

    ranks: tuple[int, ...] = ()


class InvalidError(Error, ValueError):
    """An argument makes no sense, or passes a limit."""


class TimeoutError(Error, builtins.TimeoutError):
    """The time ran out."""


class LostError(Error):
    """A rank has ended, or cannot be reached."""


class MismatchError(Error):
    """Ranks made different calls, or a message did not fit its buffer."""


class AbortedError(Error):
    """A rank aborted the context, or was interrupted in a collective."""


class CancelledError(Error):
    """The send or receive was cancelled."""


class HookError(Error):
    """A hook failed after a snapshot. Its exception is the cause of this one."""


class StoreError(Error):
    """A store cannot be reached, or failed."""
