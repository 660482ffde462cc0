"""When a snapshot is afforded, and what an error that comes again rules out."""

import random

import pytest

from adjourn._keep import catalog
from adjourn._keep.budget import Budget
from adjourn._keep.catalog import RepeatedFailure, Version


@pytest.mark.parametrize("seed", range(100))
def test_snapshots_take_most_of_one_percent_and_never_more(seed):
    draw = random.Random(seed)
    size = 10 ** draw.uniform(6, 11)
    cost = size / 1e9 * draw.uniform(0.1, 3)  # so the first guess is off in either direction
    budget, now, spent, count = Budget(int(size), 0.0), 0.0, 0.0, 0
    while count < 60:
        now += cost * draw.uniform(1, 9)
        if budget.allows(now):
            assert spent <= 0.01 * now
            seconds = cost * draw.uniform(0.7, 1.3)
            now, spent, count = now + seconds, spent + seconds, count + 1
            budget.charge(seconds, now)
    assert 0.006 < spent / now <= 0.01


def test_a_pause_is_neither_saved_up_nor_paid_for_in_full():
    budget = Budget(10**7, 0.0)
    budget.charge(0.01, 3600)
    assert not budget.allows(3600.5) and budget.allows(3602)
    budget.charge(3600, 7202)
    assert budget.allows(7204)


def history(*failures):
    """Each failure has a step, an error, and the step of the kept state that its run began from."""
    last, found = None, []
    for run, failure in enumerate(failures):
        last = catalog.after_failure(last, RepeatedFailure(run, *failure))
        found.append(
            "stop" if last.is_hopeless else "furthest" if last.is_innocent else last.barred_from
        )
    return found


def test_each_repeat_goes_further_back_until_the_scripts_own_state_has_failed():
    assert history((9, "a", None), (9, "a", 9), (9, "a", 7), (9, "a", 2), (9, "a", None)) == [
        *(None, 9, 7, 2, "stop")
    ]
    assert history(*[(0, "a", None)] * 4) == [None] * 4  # no state was ever restored


def test_an_error_that_moves_on_is_counted_but_never_stops_the_job():
    moving = (15, "a", None), (20, "a", 15), (25, "a", 20), (12, "a", None), (30, "a", 25)
    assert history(*moving) == [None, None, 15, "furthest", "furthest"]


def test_progress_begins_the_count_anew():
    assert history((1, "a", None), (3, "a", 1), (8, "a", 3), (9, "a", 8)) == [None] * 4
    assert history((5, "a", None), (500, "a", 5), (999, "a", 500)) == [None] * 3
    assert history((5, "a", None), (20, "a", 12), (30, "a", 25)) == [None] * 3  # kills between
    assert history((5, "a", None), (5, "b", 5), (5, "a", 5)) == [None] * 3
    assert history((5, "a", None), (5, "a", 5), (4, "b", 3), (6, "b", 4)) == [None, 5, 5, None]


def test_only_the_states_that_existed_then_are_under_suspicion():
    failure = RepeatedFailure(run=2, step=5, error="a", restored=5, count=2, barred_from=5)
    labels = Version(1, 3), Version(1, 5), Version(3, 5)
    assert [catalog.is_under_suspicion(each, failure) for each in labels] == [False, True, False]
    assert catalog.is_under_suspicion(labels[0], catalog.failure_for_last_try(failure))
    assert not catalog.is_under_suspicion(
        labels[1], catalog.failure_for_next_job(failure, is_edited=True)
    )
