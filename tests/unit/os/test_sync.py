"""Events and queues end their waits in time, and lose no wake-up."""

import contextlib
import queue
import signal
import threading
import time

import pytest

from adjourn._os import sync


@contextlib.contextmanager
def slow_signal(rescue):
    """A handler interrupts the block's wait and outlasts it. `rescue` ends a wait that hangs."""
    before = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.3))
    timers = [
        threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]),
        threading.Timer(20, rescue),
    ]
    try:
        for timer in timers:
            timer.start()
        yield
    finally:
        for timer in timers:
            timer.cancel()
            timer.join()
        signal.signal(signal.SIGUSR1, before)


def test_an_events_wait_ends_although_a_signal_handler_outlasts_it():
    event = sync.Flag()
    with slow_signal(event.set):
        assert not event.wait(0.2)


def test_a_queues_wait_ends_although_a_signal_handler_outlasts_it():
    items = sync.Queue()
    with slow_signal(lambda: items.put("rescue")), pytest.raises(queue.Empty):
        items.get(0.2)


def test_a_queue_gives_each_threads_items_once_and_in_order():
    items = sync.Queue()

    def write(name):
        for number in range(2000):
            items.put((name, number))

    writers = [threading.Thread(target=write, args=[name]) for name in "abc"]
    for writer in writers:
        writer.start()
    read = [items.get(20) for _ in range(6000)]
    for writer in writers:
        writer.join()
    for name in "abc":
        assert [number for whose, number in read if whose == name] == list(range(2000))
    with pytest.raises(queue.Empty):  # a wake-up that is left over is no item
        items.get(0.01)
