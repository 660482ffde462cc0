"""The order and the deadlines of teardown, seen by a backend that is neither gloo nor NCCL."""

import sys

import pytest
from harness import TESTS

ENV = {"PYTHONPATH": str(TESTS)}


def calls(job, rank):
    return [line[4:] for line in job.lines if line.startswith(f"[{rank}] ")]


def test_success_shuts_down_and_failure_aborts_in_one_order(launcher):
    job = launcher(
        """
        import stand_in; stand_in.register()
        with adjourn.process_group("stand_in") as group:
            group.on_close(lambda: stand_in.log("hook"))
            dist.new_group(), dist.new_group()
        try:
            with adjourn.process_group("stand_in"):
                dist.new_group()
                open(f"ready{rank}", "w").close()
                while rank == 0 or not os.path.exists("ready0"):
                    time.sleep(0.01)
                raise ValueError("bad batch")
        except (ValueError, adjourn.PeerFailed):
            assert not dist.is_initialized()
        """,
        env=ENV,
    ).ends(0)
    job.says("shutdown 0", "abort 3")
    expected = ["hook", "shutdown 2", "shutdown 1", "shutdown 0", "abort 4", "abort 3"]
    assert calls(job, 0) == calls(job, 1) == expected


@pytest.mark.slow
def test_a_scripts_destroy_in_finally_aborts(run):
    job = run.adjourn(
        """
        import stand_in; stand_in.register()
        dist.init_process_group("stand_in")
        try:
            raise ValueError("bad batch")
        finally:
            dist.destroy_process_group()
        """,
        ranks=1,
        env=ENV,
    )
    assert calls(job.ends(1), 0) == ["abort 0"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["asleep", "holding the GIL"])
def test_an_abort_that_hangs_is_ended_after_the_cause_is_told(run, how):
    job = run.python(
        f"""
        import stand_in; stand_in.register(abort_hangs={how!r})
        with adjourn.process_group("stand_in", close_timeout=1):
            raise ValueError("bad batch")
        """,
        env=ENV,
    )
    job.ends(1).says("failed at train.py:4", "ValueError: bad batch")
    assert job.output.index("bad batch") < job.output.index("abort 0")


@pytest.mark.slow
def test_a_shutdown_that_hangs_is_given_up_and_the_job_stays_finished(run):
    job = run.adjourn(
        """
        import stand_in; stand_in.register(shutdown_hangs="asleep")
        with adjourn.process_group("stand_in", close_timeout=1):
            pass
        say("went on")
        """,
        env=ENV,
    )
    assert job.ends(0).lines.count("went on") == 2 and job.output.count("was given up") == 1


@pytest.mark.slow
def test_an_interactive_interpreter_is_never_exited(run):
    name = run.write(
        """
        import stand_in; stand_in.register(shutdown_hangs="asleep", abort_hangs=None)
        with adjourn.process_group("stand_in", close_timeout=0.2):
            pass
        time.sleep(2)  # past every deadline
        with adjourn.process_group("gloo"):
            say("still here")
        """
    )
    run.start(sys.executable, "-i", name, env=ENV).ends(0).says("given up", "still here")


@pytest.mark.slow
def test_an_unclosed_group_is_not_touched_at_exit(run):
    job = run.torchrun(
        """
        import stand_in; stand_in.register()
        group = adjourn.process_group("stand_in")
        """,
        env=ENV,
    )
    job.ends(0).says("opened at train.py:3", "docs/lifecycle.md").never_says("shutdown", "abort")
    assert job.says("never closed").output.count("never closed") == 1


@pytest.mark.slow
def test_gloos_traffic_is_seen_when_its_threads_have_no_names(run):
    run.adjourn(
        """
        from pathlib import Path
        from adjourn._os.threads import poll
        from adjourn._torch.backends import GLOO

        def is_busy_in_a_collective():
            work = dist.all_gather([torch.empty(1 << 22)], torch.ones(1 << 22), async_op=True)
            is_quiet = GLOO.is_quiet()
            work.wait()
            return not is_quiet

        with adjourn.process_group("gloo"):
            dist.barrier()
            for name in Path("/proc/self/task").glob("*/comm"):
                if "gloo" in name.read_text():
                    name.write_text("python")
            assert poll(is_busy_in_a_collective, 30) and poll(GLOO.is_quiet, 30)
        """,
        ranks=1,
    ).ends(0)
