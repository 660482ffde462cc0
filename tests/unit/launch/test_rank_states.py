import itertools
import os

import pytest

from adjourn._launch.agent.ranks import Rank
from adjourn._launch.agent.watches import KernelStateWatch
from adjourn._model.timeouts import Timeouts
from adjourn._os import clock
from adjourn._os.processes import Process


@pytest.mark.parametrize(
    ("limit", "states", "stalls"),
    [("3", "DDDDD", True), ("3", "DDSDD", False), ("", "DDDDD", False), ("-1", "DDDDD", False)],
)
def test_uninterruptible_sleep_is_a_stall_past_its_limit(monkeypatch, limit, states, stalls):
    letters, seconds = iter(states), itertools.count()
    monkeypatch.setenv("TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT", limit)
    monkeypatch.setattr(Process, "state", lambda self: next(letters))
    monkeypatch.setattr(clock, "now", lambda: next(seconds))
    watch = KernelStateWatch([Rank(7, Timeouts(), Process.find(os.getpid()))])
    causes = [cause for _ in states if (cause := watch.poll()[1])]
    assert [cause.ranks for cause in causes] == ([(7,)] if stalls else [])
