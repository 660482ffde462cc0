"""`folder=` as a checkpoint: written while the job runs, through outages, and when a save fails."""

import json
import os
import signal
import sys

import pytest
from harness import events_in, until
from kept_jobs import ends_equal, launch, toy_script
from node_jobs import kill_node

pytestmark = pytest.mark.slow

FOLDER = "state-of-run-7"
# Trains until it is stopped, or for two more steps if there is a state. Only the times are not real.
JOB = f"""
    from adjourn._keep import snapshots
    snapshots.FIRST_FOLDER_SECONDS = snapshots.FOLDER_SECONDS = {{seconds}}
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    objects = build(shard={{shard}})
    is_first = not os.path.exists("{FOLDER}/.metadata")
    state = adjourn.keep(**objects, folder="{FOLDER}")
    last = 10**6 if is_first else state.step + 2
    def at(*now):
        now == ("committed", 2) and say("TRAINING")
        time.sleep(0.01)
    train(objects, state, last, at)
    check(objects, last, shard={{shard}})
    dist.is_initialized() and dist.destroy_process_group()
"""


def source(seconds=0.1, shard=False):
    return JOB.format(seconds=seconds, shard=shard)


def wait_for_state(run, job):
    until((run.folder / FOLDER / ".metadata").exists, lambda: f"a state beside:\n{job.output}")


@pytest.mark.ci_runs(1)
@pytest.mark.parametrize(("shard", "start_method"), [(False, "spawn"), (True, "forkserver")])
def test_a_job_that_loses_power_has_left_a_state(run, shard, start_method):
    run.start_method = start_method
    first = launch(run, source(shard=shard), restarts=0)
    wait_for_state(run, first)
    kill_node(first)
    first.never_says("is saved in", "warning")
    kept = run.folder / FOLDER
    assert not [path for path in (kept, *kept.iterdir()) if path.stat().st_mode & 0o077]
    for path in kept, *kept.iterdir():  # a folder that the user has opened up serves as well
        path.chmod(0o755)
    ends_equal(launch(run, source(shard=shard), restarts=0)).says(
        f"{FOLDER}; the last job made no last save"
    )
    assert {path.stat().st_mode & 0o777 for path in (kept, kept / "adjourn.json")} == {0o755}


def test_without_a_launcher_too_and_a_program_that_has_run_to_its_end_is_finished(run):
    name = toy_script(run, source())
    first = run.start(sys.executable, name)
    wait_for_state(run, first)
    first.send(signal.SIGKILL).ends(-9)
    ends_equal(run.start(sys.executable, name), ranks=1).says("resuming at step")
    third = run.start(sys.executable, name, "other", "arguments")
    ends_equal(third, ranks=1).says("has finished, so this one begins anew")


def take_folder_away(run):
    """Nothing can be written below a plain file. A link is replaced in one step."""
    (run.folder / "file").touch()
    point_folder_at(run, "file")


def point_folder_at(run, name):
    (run.folder / "link").symlink_to(name)
    os.replace(run.folder / "link", run.folder / FOLDER)


@pytest.fixture
def mounted(run):
    (run.folder / "disk").mkdir()
    point_folder_at(run, "disk")


def test_an_outage_is_named_and_the_writes_go_on_after_it(run, mounted):
    job = launch(run, source(), restarts=0).wait_for("TRAINING")
    take_folder_away(run)
    job.wait_for(f"warning: keep(): cannot write to {run.folder / FOLDER}")
    point_folder_at(run, "disk")
    job.wait_for("is written again").send(signal.SIGTERM).ends(143).says("is saved in")
    assert job.output.count("cannot write to") == 1


def test_a_last_save_that_fails_is_a_failure(run, mounted):
    flags = "--events=log", "--on-failure=cat >> alert"
    job = launch(run, source(seconds=600), *flags, restarts=0).wait_for("TRAINING", 2)
    take_folder_away(run)
    report = job.send(signal.SIGTERM).ends(74).report
    assert report["outcome"] == "failed"
    assert [each["cause"]["kind"] for each in report["attempts"]] == ["interrupt", "unsaved"]
    (failure,) = (each for each in events_in(run.folder / "log") if each["event"] == "failure")
    assert FOLDER in failure["text"] and json.loads((run.folder / "alert").read_text()) == failure
    assert FOLDER in "".join(run.command("report", "log").ends(0).output.split())


def hang_folder(run):
    """Whoever lists the states there opens this, and waits for good."""
    os.mkfifo(run.folder / FOLDER / "adjourn-1-1-commit-0.distcp")


def test_the_last_save_has_a_deadline(run):
    job = launch(run, source(seconds=600), restarts=0).wait_for("TRAINING", 2)
    hang_folder(run)
    job.send(signal.SIGTERM)
    until(lambda: [*(run.folder / FOLDER).glob("*weights*")], lambda: job.output)
    job.send(signal.SIGTERM).ends(74).says("could not save the state", "no answer in 10 s")


def test_a_restart_does_not_wait_for_a_folder_that_hangs(run):
    script = f"""
        objects = build()
        state = adjourn.keep(**objects, folder="{FOLDER}")
        train(objects, state, 4)
        if not attempt:
            os.mkfifo("{FOLDER}/adjourn-1-1-commit-0.distcp")
            raise OSError("a passing fault")
        check(objects, 4)
    """
    job = ends_equal(launch(run, script, ranks=1), ranks=1)
    job.says("cannot be used now (no answer in 10 s)", "resuming at step 4 from memory")


def test_a_restart_never_begins_anew_beside_a_state_that_it_cannot_read(run, mounted):
    script = f"""
        from adjourn._keep import slots
        slots.SHARE_UNASKED = 0  # as if memory were short, so that it has no copy
        objects = build()
        state = adjourn.keep(**objects, folder="{FOLDER}")
        if state.step:
            os.remove("{FOLDER}"), open("{FOLDER}", "w").close(), kill()
        train(objects, state, 4)
        sys.exit(3)
    """
    launch(run, script, ranks=1, restarts=0).ends(3).says("step 4 is saved")
    launch(run, script, ranks=1).ends(1).says("keep() cannot read its state in")
