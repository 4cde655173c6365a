"""Stores, collectives, messages and checkpoint hooks for the ranks of a job.

`Context` has the collectives, under any launcher. `Job` is a rank's part in a job of rankrun's.
`torch.distributed.init_process_group("rankrun")` needs no import.
"""

from ._native import (
    Context,
    Job,
    Loss,
    Message,
    Receiver,
    Request,
    Sending,
    Sequel,
    Stall,
    Store,
    Transfer,
)
from ._native import __version__ as __version__
from .errors import (
    AbortedError,
    CancelledError,
    Error,
    HookError,
    InvalidError,
    LostError,
    MismatchError,
    StoreError,
)

# Not in `__all__`, where it would hide the built-in one.
from .errors import TimeoutError as TimeoutError

__all__ = [
    "AbortedError",
    "CancelledError",
    "Context",
    "Error",
    "HookError",
    "InvalidError",
    "Job",
    "Loss",
    "LostError",
    "Message",
    "MismatchError",
    "Receiver",
    "Request",
    "Sending",
    "Sequel",
    "Stall",
    "Store",
    "StoreError",
    "Transfer",
]
