"""An error that comes again after a restore: in one job, at later steps, and in the next jobs."""

import re

import pytest
from kept_jobs import ends_equal, launch

pytestmark = pytest.mark.slow

JOB = """
    dist.init_process_group("gloo")
    objects = build()
    train(objects, None, {own})
    state = adjourn.keep(**objects, every=3, step={own}, folder="kept")
    def at(moment, step):
        if moment == "start" and rank and not os.path.exists("mended") and ({fails}):
            raise ValueError("bad step")
    train(objects, state, 9, at)
    check(objects, 9)
    dist.destroy_process_group()
"""


def start(run, fails, restarts, own=0):
    return launch(run, JOB.format(fails=fails, own=own), restarts=restarts)


def resumed_at(job):
    return [int(step) for step in re.findall(r"resuming at step (\d+)", job.output)]


def test_each_repeat_goes_further_back_and_the_work_is_never_erased(run):
    job = start(run, "step == 5", restarts=9).ends(65)
    job.says("giving up: step 5 has failed 4 times with ValueError at train.py:8")
    assert resumed_at(job) == [5, 3, 0]
    assert [each["cause"]["kind"] for each in job.report["attempts"]] == ["exception"] * 4 + [
        "repeat"
    ]
    (run.folder / "mended").touch()
    assert resumed_at(ends_equal(start(run, "step == 5", restarts=0))) == [5]


def test_an_older_state_may_cure_it(run):
    assert resumed_at(ends_equal(start(run, "step == 5 and attempt < 2", restarts=2))) == [5, 3]


def test_the_last_restart_goes_straight_to_the_scripts_checkpoint(run):
    job = ends_equal(start(run, "step == 5 and attempt < 2", restarts=2, own=1))
    assert resumed_at(job) == [5, 1]


def test_a_state_that_was_not_at_fault_is_taken_again(run):
    """The cause lies elsewhere, so each attempt now fails at once. Later runs overwrite all they can."""
    job = start(run, "step == [8, 8, 8, 7, -1][attempt]", restarts=4)
    assert resumed_at(ends_equal(job)) == [8, 6, 0, 8]


def test_it_is_counted_across_steps(run):
    job = ends_equal(start(run, "step == [4, 5, 6, -1][attempt]", restarts=3))
    assert resumed_at(job)[:2] == [4, 5] and resumed_at(job)[2] < 4


def test_it_is_counted_across_jobs_until_the_script_is_edited(run):
    jobs = [start(run, "step == 5", restarts=0).ends(1) for _ in range(3)]
    assert [resumed_at(job) for job in jobs[:2]] == [[], [5]]
    jobs[2].says("step 5 is refused: step 5 has failed again")
    assert resumed_at(ends_equal(start(run, "False", restarts=0))) == [5]
