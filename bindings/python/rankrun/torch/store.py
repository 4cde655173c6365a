"""One of PyTorch's stores, with the methods of `rankrun.Store`."""

from __future__ import annotations

import time

import torch.distributed as dist

from .. import errors

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.05


class TorchStore:
    """Wraps any `torch.distributed.Store`. `rankrun.Context` does so by itself when it is given one."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        """Gives `key` this value, in place of any that it had."""
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        """The value of `key`, or None."""
        return bytes(self._store.get(key)) if self._store.check([key]) else None

    def wait(self, key: str, timeout: float | None = None) -> bytes:
        """The value of `key`, as soon as it has one."""
        # PyTorch's own wait ignores Ctrl-C, and logs every timeout.
        start, pause = time.monotonic(), _FIRST_PAUSE
        while (value := self.get(key)) is None:
            if timeout is not None and time.monotonic() - start >= timeout:
                raise errors.TimeoutError(f"nobody set {key!r} in PyTorch's store within {timeout} seconds")
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        return value
