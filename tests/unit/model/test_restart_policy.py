"""When the launcher restarts at once, when it waits, and when it gives up."""

import random
import signal

import pytest

from adjourn._model import restarts
from adjourn._model.cause import Cause, died
from adjourn._model.restarts import FailureHistory, RestartPolicy

YOUNG, OLD = 0.3, 600.0
KILL = died(1, -signal.SIGKILL, "host", 7)


def error(message="OSError: away for 1.5 s", line=9, rank=0):
    return Cause("exception", (rank,), message, f"train.py:{line}", detail=f"Traceback\n{message}")


def histories(failures, policy=None):
    history = FailureHistory()
    for used, (cause, seconds) in enumerate(failures):
        history = restarts.record_failure(policy or RestartPolicy(), history, cause, seconds, used)
        yield history


@pytest.mark.parametrize(
    ("failures", "waits"),
    [
        ([(error(), YOUNG)] * 8, [0, 2, 4, 8, 16, 32, 60, 60]),
        (
            [(error("OSError: refused"), YOUNG), (error("OSError: timed out", rank=3), YOUNG)],
            [0, 2],
        ),
        ([(error(), YOUNG), (error(line=20), YOUNG), (error("KeyError: 1"), YOUNG)], [0, 0, 0]),
        ([(error(), YOUNG), (error(line=20), YOUNG)] * 2, [0, 0, 2, 4]),
        ([(error(), YOUNG)] * 3 + [(error(), OLD), (error(), YOUNG)], [0, 2, 4, 0, 2]),
        ([(error(), OLD)] * 3, [0, 0, 0]),
        ([(KILL, YOUNG)] * 3, [0, 0, 0]),
    ],
)
def test_the_waits(failures, waits):
    assert [history.wait for history in histories(failures)] == waits


@pytest.mark.parametrize("seed", range(20))
def test_any_run_of_failures(seed):
    rng = random.Random(seed)
    causes = [error(), error("OSError: away for 20.25 s", rank=1), error(line=20), KILL]
    failures = [(rng.choice(causes), rng.choice([YOUNG] * 5 + [10.0, OLD])) for _ in range(200)]
    policy = RestartPolicy(rng.choice([0, 2]), refill_after=rng.choice([None, 60]))
    refunded, run = 0, []
    for index, history in enumerate(histories(failures, policy)):
        cause, seconds = failures[index]
        assert 0 <= history.wait <= (60 if policy.first_wait else 0)
        if index == 0 or cause is KILL or seconds > YOUNG:
            assert history.wait == 0
        if policy.refill_after and seconds == OLD:
            refunded, run = index, []
        run = [*run, cause] if run and run[-1].location == cause.location else [cause]
        assert (history.refunded, history.repeats) == (refunded, len(run))


def test_failures_are_equal_apart_from_their_numbers():
    messages = "KeyError: 'label' in 3f9a", "KeyError: 'label' in 77", "KeyError: 'image' in 77"
    first, second, third = (restarts.signature(error(message)) for message in messages)
    assert first == second != third
