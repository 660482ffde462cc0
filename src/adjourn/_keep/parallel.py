"""Work on memory, shared among threads. One core cannot use all of the memory's bandwidth."""

import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from adjourn._os import threads

T = TypeVar("T")

_MOST_THREADS, _BYTES_FOR_A_THREAD = 8, 1 << 24


def for_each(items: Iterable[T], function: Callable[[T], object], size: Callable[[T], int]) -> None:
    """`size` gives an item's bytes. The largest go first."""
    work = sorted(items, key=size)

    def take_until_done() -> None:
        while True:
            try:
                item = work.pop()
            except IndexError:  # all are taken
                return
            function(item)

    worthwhile = sum(map(size, work)) // _BYTES_FOR_A_THREAD
    count = min(len(os.sched_getaffinity(0)), _MOST_THREADS, worthwhile)
    helpers = [threads.Task(take_until_done, or_inline=True) for _ in range(count - 1)]
    try:
        take_until_done()
    finally:
        work.clear()
        for helper in helpers:
            helper.result(None)
