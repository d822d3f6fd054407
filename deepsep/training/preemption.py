"""Deferral of a job scheduler's SIGTERM until the current training step has finished."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGTERM_EXIT_CODE = 128 + signal.SIGTERM  # the shell's status for a process that SIGTERM killed


@contextmanager
def defer_sigterm() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets instead of terminating the process.

    If the event is set and the block exits normally, the signal is raised again afterwards.
    Outside the main thread, where Python allows no signal handler, the event is never set.
    """
    sigterm_received = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield sigterm_received
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sigterm_received.set())
    try:
        yield sigterm_received
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
    if sigterm_received.is_set():
        signal.raise_signal(signal.SIGTERM)
