import os

import pytest

from adjourn._launch.agent.ranks import Rank
from adjourn._model.timeouts import Timeouts
from adjourn._os import clock
from adjourn._os.processes import Process


@pytest.mark.parametrize(
    ("is_dumping", "seconds", "expected"), [(False, 12, True), (True, 12, False), (True, 31, True)]
)
def test_a_core_dump_gets_thirty_seconds(monkeypatch, is_dumping, seconds, expected):
    if is_dumping:
        monkeypatch.setattr(Process, "is_dumping_core", lambda self: True)
    process, stopped_at = Process.find(os.getpid()), clock.now() - seconds
    rank = Rank(0, Timeouts(), process, stopped_at=stopped_at, allowed=11.5)
    assert rank.is_overdue() == expected
