"""`adjourn.standby()`."""

import signal

import psutil
import pytest
from harness import until
from standby_jobs import TAIL, fail, paused_at, pids, start


def test_all_above_the_call_runs_ahead(fresh):
    fresh.write(
        "from adjourn import standby as ready\ndef prepare():\n    ready()", "helpers.py", ""
    )
    source = """
        import helpers, multiprocessing
        def main():
            global pool
            open(f"loaded{ATTEMPT}", "x").close()
            print("loading for", ATTEMPT, "in a debugger:", bool(sys.gettrace()))
            pool = multiprocessing.get_context("fork").Pool(1)
            helpers.prepare()
            open(f"below{ATTEMPT}", "x").close()
        main()
        pool.apply(os.system, [f"echo child says {ATTEMPT} 3"])
    """
    job = start(fresh, source)
    standbys = paused_at(fresh, job, "helpers.py:3")
    assert (fresh.folder / "loaded1").exists() and not (fresh.folder / "below1").exists()
    job.never_says("loading for 1")
    assert fail(fresh, job) == pids(standbys)
    job.says("loading for 1 in a debugger: False", "child says 1 3").never_says("will repeat")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("above", "call", "reason"),
    [
        ("pass", "if ATTEMPT == '0': adjourn.standby()", "did not reach that call"),
        (
            "assert ATTEMPT == '0' or os.path.exists('fail')",
            "adjourn.standby()",
            "train.py:4 raised AssertionError",
        ),
    ],
)
def test_a_standby_that_misses_the_call_goes_no_further(fresh, above, call, reason):
    source = f"""
        import adjourn
        try:
            {above}
            {call}
            open(f"trained{{ATTEMPT}}", "w")
        finally:
            open(f"saved{{ATTEMPT}}", "w")
    """
    job = start(fresh, source).wait_for("repeat the code above adjourn.standby()").says(reason)
    standbys = fresh.ready_standbys(job, 1)
    assert not [*fresh.folder.glob("trained1"), *fresh.folder.glob("saved1")]
    assert fail(fresh, job) == pids(standbys)


def test_a_standby_is_heard_out_when_a_busy_launcher_learns_of_its_exit_first(fresh):
    hook = """
        import os, time
        if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "1" and not os.path.exists("go"):
            os.symlink(str(os.getpid()), "standby")
            while not os.path.exists("go"):
                time.sleep(0.02)
    """
    fresh.write(hook, "site-packages/sitecustomize.py", "")
    job = start(fresh, "import adjourn\nif ATTEMPT == '0': adjourn.standby()")
    until((fresh.folder / "standby").is_symlink, lambda: f"a standby beside:\n{job.output}")
    standby = psutil.Process(int((fresh.folder / "standby").readlink().name))
    job.send(signal.SIGSTOP)
    (fresh.folder / "go").touch()
    until(lambda: not standby.is_running(), "the standby's exit")
    job.send(signal.SIGCONT).wait_for("standby").says("did not reach that call")
    standbys = fresh.ready_standbys(job, 1)
    assert fail(fresh, job) == pids(standbys)


@pytest.mark.slow
def test_a_standby_that_exits_cleanly_before_it_connects_is_not_awaited(fresh):
    hook = """
        import os
        if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "1" and not os.path.exists("exited"):
            open("exited", "w").close()
            os._exit(0)
    """
    fresh.write(hook, "site-packages/sitecustomize.py", "")
    job = start(fresh, "").wait_for("the standby of rank 0 exited with status 0")
    fail(fresh, job)
    job.never_says("not ready at its turn")


@pytest.mark.slow
def test_a_call_that_no_rank_makes_moves_nothing(fresh):
    source = (
        "import adjourn\nopen(f'started{ATTEMPT}', 'w')\nif 'FAST' in os.environ: adjourn.standby()"
    )
    job = start(fresh, source)
    assert fresh.ready_standbys(job, 1)[0].location == "train.py:3"
    assert not (fresh.folder / "started1").exists()
    fail(fresh, job)


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("turn", ["before", "after"])
def test_a_handler_that_saves_runs_only_in_a_rank(fresh, turn):
    source = """
        import adjourn, signal
        signal.signal(signal.SIGTERM, lambda *_: (open(f"saved{ATTEMPT}", "w"), os._exit(0)))
        assert callable(signal.getsignal(signal.SIGTERM))
        adjourn.standby()
    """
    job = start(fresh, source, tail=TAIL + "time.sleep(600)")
    (standby,) = paused_at(fresh, job, "train.py:5")
    if turn == "after":
        (fresh.folder / "fail").touch()
        job.wait_for(f"attempt 1 in {standby.process.pid}")
    else:  # as a scheduler would, which signals every process
        standby.process.send(signal.SIGTERM)
    job.send(signal.SIGTERM).ends(143)
    saved = [path.name for path in fresh.folder.glob("saved*")]
    assert saved == ["saved0" if turn == "before" else "saved1"]


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("under", ["adjourn", "python", "torchrun"])
def test_it_returns_at_once_and_refuses_to_follow_a_group(run, under):
    source = """
        say("returned", adjourn.standby())
        with adjourn.process_group() if "RANK" not in os.environ else torch.no_grad():
            dist.is_initialized() or dist.init_process_group("gloo")
            adjourn.standby()
    """
    getattr(run, under)(source).ends(1).says(
        "returned None", "Move the call above init_process_group()"
    )
