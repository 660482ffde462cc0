"""Standbys that are dead or late at their turn."""

import signal

import psutil
import pytest
from harness import until
from standby_jobs import fail, paused_at, pids, start

FAILS_IN_EACH_ATTEMPT = """
os.write(1, f"attempt {ATTEMPT} in {os.getpid()}\\n".encode())
while not os.path.exists("finish"):
    assert not os.path.exists(f"fail{ATTEMPT}")
    time.sleep(0.02)
"""


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("fate", ["killed", "stopped", "not ready", "stuck"])
def test_a_bad_standby_costs_only_time(fresh, fate):
    library = f"""
        if ATTEMPT == os.environ["RANK"] == "1" and not has_appeared("slow"):
            mark("slow")
            while {fate == "stuck"} or ({fate == "not ready"} and not has_appeared("finish")):
                time.sleep(0.02)
    """
    job = start(fresh, "import library", library=library, ranks=2)
    fresh.ready_standbys(job, 2 if fate in ("killed", "stopped") else 1)
    until((fresh.folder / "slow").exists, "the slow standby")
    good, bad = sorted(fresh.standbys(job), key=lambda each: each.rank)
    if fate in ("killed", "stopped"):
        bad.process.send(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
    if fate == "not ready":
        (fresh.folder / "fail").touch()
        job.wait_for("restarting")
        fresh.command("status").ends(0)
        job.never_says("attempt 1")  # the other one would wait for it in init, and could time out
        (fresh.folder / "finish").touch()
    second = fail(fresh, job)
    assert len(second) == 2 and len(job.report["attempts"]) == 2
    assert (bad.process.pid in second) == (fate in ("stopped", "not ready"))
    assert good.process.pid in second or fate == "stuck"


@pytest.mark.slow
def test_standbys_are_given_up_only_when_they_are_late_twice_in_a_row(fresh):
    library = """
        if ATTEMPT in "134" and not has_appeared(f"stuck{ATTEMPT}"):
            mark(f"stuck{ATTEMPT}")
            time.sleep(600)
    """
    job = start(
        fresh, "import library", "--max-restarts=5", library=library, tail=FAILS_IN_EACH_ATTEMPT
    )

    def restart_with_a_stuck_standby(attempt):
        until((fresh.folder / f"stuck{attempt}").exists, f"a standby for attempt {attempt}")
        (fresh.folder / f"fail{attempt - 1}").touch()
        job.wait_for(f"attempt {attempt} in")

    restart_with_a_stuck_standby(1)
    job.wait_for("not ready at its turn").never_says("there are no standbys")
    (ready,) = pids(fresh.ready_standbys(job, 1))
    (fresh.folder / "fail1").touch()
    job.wait_for(f"attempt 2 in {ready}")
    restart_with_a_stuck_standby(3)
    job.never_says("there are no standbys")
    restart_with_a_stuck_standby(4)
    job.wait_for("there are no standbys")
    (fresh.folder / "finish").touch()
    job.ends(0)


@pytest.mark.slow
def test_a_restart_waits_for_no_standby_of_a_keeper_that_was_killed(fresh):
    # It takes seconds to end this child, so the launcher is due to start standbys right after.
    source = """
        import adjourn, signal
        if ATTEMPT == "1" and not has_appeared("child") and os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN); os.mkdir("child"); time.sleep(600)
        adjourn.standby()
    """
    job = start(fresh, source)
    paused_at(fresh, job, "train.py:5")
    until((fresh.folder / "child").exists, "the standby's child")
    psutil.Process(job.process.pid).children()[0].kill()
    job.ends(0).says("the keeper process was killed", "attempt 1 in")
    job.never_says("not ready")
