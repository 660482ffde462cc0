"""The clock for waits."""

import time

from adjourn._os import clock, sync, threads


def test_a_wait_ends_although_the_program_has_frozen_time(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 1.0)
    waiting = threads.Task(lambda: sync.Flag().wait(0.01))
    for _ in range(1000):  # no timed wait of ours may be what bounds this test
        if waiting.wait(0):
            break
        time.sleep(0.01)
    assert waiting.result(0) is False


def test_a_suspension_counts_as_one_second(monkeypatch):
    monkeypatch.setattr(clock, "_state", (time.monotonic() - 3600, 100.0))
    assert 101 <= clock.now() < 200
