"""Ranks whose init cannot complete, and ranks whose init is only unusual."""

import signal

import pytest
from harness import free_port

# The job's two ranks and a third member, so that there is no guard. It has the launcher's store.
WITH_OUTSIDER = """
    say('READY')
    dist.init_process_group('gloo', rank=rank, world_size=3)
    dist.barrier()
"""


def chosen_port():
    return "--master-addr=127.0.0.1", f"--master-port={free_port()}"


@pytest.mark.ci_runs(2)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("opening", "blamed", "message"),
    [
        ("dist.init_process_group('gloo', rank=rank % 2, world_size=3)", [2], "ranks 0, 2 each passed rank=0"),
        ("dist.init_process_group('gloo', rank=rank, world_size=3 + (rank == 1))", [1], "rank 1 passed world_size=4 to init, but 3 ranks"),
        ("adjourn.process_group('gloo', rank=rank, world_size=8)", [0, 1, 2], "world_size=8 to init, but 3 ranks"),
        ("next(adjourn.attempts(2, backend='gloo', rank=0, world_size=3))", [1, 2], "ranks 0-2 each passed rank=0"),
        ("os.environ['MASTER_PORT'] = os.environ['PORT']; dist.init_process_group('gloo', rank=rank, world_size=4)", [0, 1, 2], "world_size=4"),
        ("dist.init_process_group('gloo', 'file://' + os.path.abspath('f'), rank=0, world_size=3)", [1, 2], "each passed rank=0"),
    ],
    ids=["one number twice", "one size", "library", "attempts", "own address", "file"],
)  # fmt: skip
def test_numbers_that_can_make_no_group(run, opening, blamed, message):
    job = run.adjourn(opening, ranks=3, env={"PORT": str(free_port())})
    job.ends(1).says(message, "train.py:2").never_says("had to be killed")
    assert (job.cause["kind"], job.cause["ranks"]) == ("mismatch", blamed)


def test_a_world_size_that_is_too_small(run):
    source = "dist.init_process_group('gloo', rank=rank, world_size=2); dist.barrier()"
    job = run.adjourn(source, ranks=3).ends(1).says("world_size=2, but 3 ranks were started")
    assert job.cause["ranks"] == [2]


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    "opening",
    [
        "dist.init_process_group('gloo', rank=1 - rank, world_size=2)",
        "dist.init_process_group('gloo', 'file://' + os.path.abspath(f'f{rank}'), rank=0, world_size=1)",
    ],
    ids=["reversed", "each alone"],
)
def test_other_numbers_that_do_make_a_group(run, opening):
    source = f"time.sleep(3 * rank); {opening}; dist.barrier(); dist.destroy_process_group()"
    run.adjourn(source).ends(0).never_says("adjourn:")


@pytest.mark.slow
def test_a_member_that_a_rank_starts_may_come_late(run):
    source = """
        import subprocess
        if rank == 0:
            late = 'import time, torch.distributed as d; time.sleep(3); d.init_process_group("gloo", rank=2, world_size=3); d.barrier()'
            child = subprocess.Popen([sys.executable, '-c', late])
        dist.init_process_group('gloo', rank=rank, world_size=3)
        dist.barrier()
        if rank == 0: assert child.wait() == 0
    """
    run.adjourn(source).ends(0)


@pytest.mark.slow
def test_at_a_chosen_port_an_outsider_may_join_so_there_is_only_a_notice(run):
    flags = chosen_port()
    job = run.adjourn(WITH_OUTSIDER, *flags).wait_for("no failure yet")
    job.says("passed world_size=3 to init, but 2 ranks were started")
    place = {"RANK": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": flags[1].partition("=")[2]}
    run.python(WITH_OUTSIDER, env=place).ends(0)
    job.ends(0)


@pytest.mark.slow
def test_a_wait_in_init_obeys_the_hang_timeout(run):
    job = run.adjourn(WITH_OUTSIDER, *chosen_port(), "--hang-timeout=2").ends(1)
    job.says("stall: waited", "init with world_size=3 at train.py:3")
    assert job.cause["kind"] == "stall"


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("address", ["None", "'tcp://127.0.0.1:' + os.environ['PORT']"])
def test_the_rank_that_is_late_for_init_is_named(run, address):
    source = f"""
        if rank == 1: time.sleep(600)
        dist.init_process_group('gloo', {address}, rank=rank, world_size=2)
    """
    job = run.adjourn(source, "--hang-timeout=2", env={"PORT": str(free_port())}).ends(1)
    assert (job.cause["kind"], job.cause["ranks"]) == ("stall", [1])
    job.says("train.py:2")


@pytest.mark.slow
def test_ctrl_c_shows_a_wait_in_init(run):
    job = run.adjourn(WITH_OUTSIDER, *chosen_port()).wait_for("no failure yet")
    job.send(signal.SIGINT).ends(130).says("ranks 0-1: init_process_group at train.py:3")
    job.never_says("had to be killed")


@pytest.mark.slow
def test_a_rank_that_stops_in_init_before_its_guard_is_up_is_blamed_alone(run):
    job = run.adjourn(
        """
        from adjourn._group import process
        from adjourn._group.watchdog import Watchdog
        if rank == 0:
            process.open_guard = lambda *_, **__: os.kill(os.getpid(), signal.SIGSTOP)
            while not os.path.exists("started"):
                time.sleep(0.01)
        else:
            Watchdog._report_long_wait = lambda *_: None  # so the launcher's timer decides
            open("started", "w").close()
        dist.init_process_group("gloo")
        """,
        "--hang-timeout=4",
        "--close-timeout=2",
    ).ends(1)
    assert (job.cause["kind"], job.cause["ranks"]) == ("stall", [0])
