"""Ordinary scripts that a restart must leave as an undisturbed run would. Each judges itself."""

import shutil
import signal
import sys

import kept_jobs
import pytest
from harness import ROOT, TESTS

CASES = TESTS / "cases" / "resume"
QUICK = "checkpoint_at_the_top_of_the_step", "resume_goes_on_in_both_loops"
OWN_TESTS = (
    "every_save_fails",
    "folder_outlives_its_experiment",
    "plain_python_ends_in_a_traceback",
    "two_jobs_share_a_folder",
)
RESTARTED = sorted(path.stem for path in CASES.glob("*.py") if path.stem not in OWN_TESTS)


def case(run, name):
    return shutil.copy(CASES / f"{name}.py", run.folder)


def is_right(job):
    return kept_jobs.is_right(job).never_says("warning: keep")


@pytest.mark.ci_runs(len(RESTARTED) + 1)
@pytest.mark.parametrize(
    ("name", "start_method"),
    [
        *(
            pytest.param(n, "forkserver", marks=[pytest.mark.slow] * (n not in QUICK))
            for n in RESTARTED
        ),
        *(pytest.param(name, "spawn", marks=pytest.mark.slow) for name in QUICK),
    ],
)
def test_a_restart_ends_as_an_undisturbed_run(run, name, start_method):
    if name.startswith("stateful_loader"):
        pytest.importorskip("torchdata")
    run.start_method = start_method
    job = is_right(run.launch("--max-restarts=2", "--restart-wait=0", case(run, name)))
    assert "repeated" not in job.says("adjourn: restarting").output, job.output


@pytest.mark.slow
def test_a_save_that_always_fails_fails_the_job(run):
    job = run.launch("--max-restarts=9", "--restart-wait=0", case(run, "every_save_fails"))
    assert "WRONG" not in job.ends(65).says("not_mounted").output


@pytest.mark.slow
def test_plain_python_ends_without_a_traceback(run):
    job = run.start(sys.executable, case(run, "plain_python_ends_in_a_traceback"))
    assert job.ends(0).lines[-1] == "done"


@pytest.mark.slow
def test_a_folder_serves_one_experiment_until_that_has_finished(run):
    script = case(run, "folder_outlives_its_experiment")
    run.launch(script, 1).ends(1).says("step 95 is saved")
    (run.folder / "requeued").touch()
    run.launch(script, -1).ends(1).says(
        "holds the unfinished state of", "delete", "another folder="
    )
    is_right(run.launch(script, 1)).says("resuming at step 95")
    is_right(run.launch(script, -1)).says("has finished, so this one begins anew")


@pytest.mark.slow
def test_two_jobs_cannot_share_a_folder(run):
    script = case(run, "two_jobs_share_a_folder")
    first = run.launch(script, 0.125, ranks=1).wait_for("keeping")
    run.launch(script, 0.5, ranks=1).ends(1).says("kept-states is in use by another job")
    first.send(signal.SIGTERM).ends(143).says("is saved in")
    (run.folder / "requeued").touch()
    job = run.launch(script, 0.125, ranks=1).ends(0).says("resuming at step", "RIGHT")
    job.says("not exact: the loop's made was")  # it counts the steps of this process


@pytest.mark.slow
@pytest.mark.ci_runs(1)
@pytest.mark.parametrize("first", [0, 8])
def test_generated_loops_end_as_undisturbed_ones(run, first):
    flags = f"--first={first}", "--count=8", "--jobs=1"
    job = run.start(sys.executable, ROOT / "chaos" / "loops.py", *flags)
    job.ends(0, seconds=900).says("8 of 8 programs are right")
