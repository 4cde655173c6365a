"""What is under way: collectives on a group's thread, and messages.

These are subclasses, since PyTorch's own way to make a work from a future loses errors and crashes DDP.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from queue import Queue
from typing import Any

import torch
import torch.distributed as dist

from .. import errors
from .._native import Context, Transfer

# A caller that starts more collectives than this waits until there is room.
MAX_QUEUED = 1 << 16


def _seconds(timeout: timedelta | None) -> float | None:
    """To PyTorch, a timeout of zero is none."""
    return timeout.total_seconds() if timeout and timeout > timedelta(0) else None


class Finished(dist.Work):  # type: ignore[misc]
    """Stands for any collective whose caller has waited for it."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


class Collective(dist.Work):  # type: ignore[misc]
    """A collective that was handed to a `Worker`. It keeps its tensors alive."""

    def __init__(self, run: Callable[[], None], outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._run, self._outputs = run, outputs
        self._error: Exception | None = None
        self._ended = threading.Event()
        self._future = torch.futures.Future()

    def run(self) -> None:
        try:
            self._run()
        except Exception as error:  # noqa: BLE001 It is raised where the work is waited for.
            self._error = error
        self._ended.set()
        if self._error is None:
            self._future.set_result(self._outputs)
        else:
            self._future.set_exception(self._error)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._ended.wait(_seconds(timeout)):
            raise errors.TimeoutError(f"the collective has not ended within {timeout}")
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> Any:
        # To C++, `set_exception` sets a value. Only an error from a callback is an error there.
        return self._future.then(lambda future: future.wait())


class Worker:
    """Runs a group's asynchronous collectives in order, on a thread that starts when it is first needed."""

    def __init__(self, context: Context) -> None:
        # Until its callbacks have run, since those may start collectives that come next in the order.
        self.unfinished: deque[Collective] = deque()
        self._context = context
        self._queue: Queue[Collective | None] = Queue(MAX_QUEUED)
        self._thread: threading.Thread | None = None
        self._turn = threading.Lock()
        self._process = os.getpid()

    def submit(self, work: Collective) -> None:
        if threading.current_thread() is self._thread or os.getpid() != self._process:
            # A future's callback, which may wait for it; or a forked child, which has no thread.
            work.run()
            return
        with self._turn:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="rankrun-torch", daemon=True)
                self._thread.start()
                atexit.register(self._abandon)
            self.unfinished.append(work)
            self._queue.put(work)

    def stop(self) -> None:
        """Returns when all that was submitted has ended."""
        with self._turn:
            if self._thread is not None:
                self._queue.put(None)
                self._thread.join()
                self._thread = None
                atexit.unregister(self._abandon)

    def _abandon(self) -> None:
        """An exit while the thread is inside PyTorch would abort the process."""
        if not all(work.is_completed() for work in self.unfinished.copy()):
            self._context.abort()
        self.stop()

    def _serve(self) -> None:
        while self._queue.get() is not None:
            self.unfinished[0].run()
            self.unfinished.popleft()


class Message(dist.Work):  # type: ignore[misc]
    """A send or a receive. `landed` runs once, after it has ended well."""

    def __init__(self, transfer: Transfer, landed: Callable[[], object] | None = None) -> None:
        super().__init__()
        self._transfer, self._landed, self._rank = transfer, landed, -1

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._rank, _ = self._transfer.wait(_seconds(timeout))
        landed, self._landed = self._landed, None
        if landed is not None:
            with torch.inference_mode():
                landed()
        return True

    def is_completed(self) -> bool:
        has_ended = self._transfer.test()
        if has_ended:
            # A failure is an end too, and is for `wait` to raise.
            with suppress(errors.Error):
                self.wait()
        return has_ended

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self._transfer.test():
                self._transfer.wait()
        except errors.Error as error:
            return error
        return None

    def _source_rank(self) -> int:
        return self._rank

    source_rank = _source_rank
