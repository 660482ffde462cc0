"""Which attempts a set of processes adds to the report."""

import signal

import pytest

from adjourn._model import report
from adjourn._model.cause import Cause, interrupted
from adjourn._model.report import Ending

FIRST, SECOND = (Cause("exception", (rank,), "ValueError") for rank in range(2))
STOP, ECHO = interrupted(signal.SIGTERM), interrupted(signal.SIGTERM, rank=1)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (([], None, None, True), [Ending(None)]),
        (([FIRST], None, None, True), [Ending(FIRST, in_process=True), Ending(None)]),
        (([FIRST, SECOND], SECOND, None, True), [Ending(FIRST, in_process=True), Ending(SECOND)]),
        (([ECHO], None, STOP, False), [Ending(STOP)]),
        (([], ECHO, STOP, False), [Ending(STOP)]),
        (([], FIRST, STOP, True), [Ending(STOP)]),
        (([], FIRST, STOP, False), [Ending(FIRST), Ending(STOP)]),
    ],
)
def test_endings(facts, expected):
    assert report.endings(*facts) == expected
