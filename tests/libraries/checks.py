"""Assertions for programs that use the Python package."""

import signal
from contextlib import contextmanager


@contextmanager
def raises(kind, words=""):
    """Gives a list, which afterwards holds the exception."""
    caught = []
    try:
        yield caught
    except kind as error:
        assert words in str(error), repr(error)
        caught.append(error)
    else:
        raise AssertionError(f"no {kind.__name__}")


@contextmanager
def interrupted():
    """What is within never ends by itself, so Ctrl-C finds it whenever that comes."""

    def interrupt(_, frame):
        if frame.f_globals["__name__"] not in (__name__, "contextlib"):
            raise KeyboardInterrupt
        # The block has yet to begin.
        signal.setitimer(signal.ITIMER_REAL, 0.1)

    signal.signal(signal.SIGALRM, interrupt)
    with raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        yield
