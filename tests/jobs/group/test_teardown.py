"""The order and the deadlines of teardown, seen by a stand-in for NCCL."""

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


@pytest.mark.parametrize(
    "init", ['adjourn.process_group("stand_in")', 'dist.init_process_group("stand_in")']
)
def test_garbage_from_an_aborted_wait_is_never_used(run, init):
    job = run.adjourn(
        f"""
        import stand_in; stand_in.register()
        {init}
        if rank == 1:
            while not os.path.exists("waiting"):
                time.sleep(0.01)
            raise ValueError("bad batch")
        try:
            weights = torch.ones(1)
            open("waiting", "w").close()
            dist.all_reduce(weights)
            say("saved", weights)
        except adjourn.PeerFailed as error:
            say("stopped by", error.cause.ranks)
            raise
        """,
        env=ENV,
    )
    job.ends(1).says("stopped by (1,)").never_says("saved", "shutdown")


def test_without_adjourn_an_aborted_wait_gives_garbage(run):
    run.python(
        """
        import stand_in; stand_in.register()
        dist.init_process_group("stand_in", store=dist.HashStore(), rank=0, world_size=1)
        dist.group.WORLD.abort()
        weights = torch.ones(1)
        dist.all_reduce(weights)
        say("saved", weights)
        """,
        env=ENV,
    ).ends(0).says("saved tensor([nan])")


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


@pytest.mark.parametrize("how", ["asleep", "holding the GIL"])
@pytest.mark.quick("asleep")
def test_a_shutdown_that_hangs_is_ended(run, how):
    job = run.adjourn(
        f"""
        import stand_in; stand_in.register(shutdown_hangs={how!r})
        with adjourn.process_group("stand_in", close_timeout=1):
            pass
        say("went on")
        """,
        env=ENV,
    )
    job.ends(1).never_says("went on")
    if how == "asleep":
        job.says("did not finish destroying")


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
