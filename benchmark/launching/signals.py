"""Notes a request to stop, so that the launcher can pass it on and wait."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


def existing_signals(*names: str) -> list[int]:
    """Windows lacks most."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


@contextmanager
def catch_signals(*names: str) -> Iterator[list[int]]:
    """Yields a list that collects the signals received. SIGHUP stays ignored under nohup."""
    received: list[int] = []
    ignored = [number for number in existing_signals("SIGHUP") if signal.getsignal(number) == signal.SIG_IGN]
    caught = [number for number in existing_signals(*names) if number not in ignored]
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in caught}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
