"""Which attempts a set of processes adds to the report."""

import signal

import pytest

from adjourn._model import report
from adjourn._model.cause import Cause, interrupted
from adjourn._model.report import AttemptResult

FIRST, SECOND = (Cause("exception", (rank,), "ValueError") for rank in range(2))
STOP, COPY = interrupted(signal.SIGTERM), interrupted(signal.SIGTERM, rank=1)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (([], None, None, True), [AttemptResult(None)]),
        (([FIRST], None, None, True), [AttemptResult(FIRST, in_process=True), AttemptResult(None)]),
        (
            ([FIRST, SECOND], SECOND, None, True),
            [AttemptResult(FIRST, in_process=True), AttemptResult(SECOND)],
        ),
        (([COPY], None, STOP, False), [AttemptResult(STOP)]),
        (([], COPY, STOP, False), [AttemptResult(STOP)]),
        (([], FIRST, STOP, True), [AttemptResult(STOP)]),
        (([], FIRST, STOP, False), [AttemptResult(FIRST), AttemptResult(STOP)]),
    ],
)
def test_results(facts, expected):
    assert report.results(*facts) == expected
