"""Time in which a job, or a part of it, did not run."""

import ctypes
import os
import signal
import subprocess
import time

import psutil
import pytest
from harness import until
from node_jobs import all_end_alike, static

# Rank 1 waits in the barrier until the test lets rank 0 go on.
WAITS = """
    dist.init_process_group("gloo")
    dist.barrier()
    say("READY", os.getpid())
    while rank == 0 and not os.path.exists("go"):
        time.sleep(0.01)
    dist.barrier()
    dist.destroy_process_group()
"""


def ranks_of(job, count=2):
    job.wait_for("READY", count)
    return [psutil.Process(int(line.split()[1])) for line in job.lines if line.startswith("READY")]


@pytest.mark.slow
def test_a_suspended_job_has_not_waited(run):
    job = run.adjourn(WAITS, "--hang-timeout=6").wait_for("READY", 2)
    time.sleep(0.6)  # so that rank 1's wait has been noticed
    processes = job.processes()
    for process in processes:
        process.suspend()
    time.sleep(8)
    for process in processes:
        process.resume()
    time.sleep(1)  # the watchdog looks at the wait again
    (run.folder / "go").touch()
    job.ends(0).never_says("adjourn:")


def test_ctrl_z_stops_the_ranks_until_the_launcher_is_continued(run):
    job = run.adjourn(WAITS)
    everyone = [*ranks_of(job), psutil.Process(job.process.pid)]
    for _ in range(2):
        job.send(signal.SIGTSTP)
        until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in everyone), "a stop")
        job.send(signal.SIGCONT)
        until(lambda: all(each.status() != psutil.STATUS_STOPPED for each in everyone), "a start")
    (run.folder / "go").touch()
    job.ends(0).never_says("adjourn:")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("opener", ["adjourn.process_group", "dist.init_process_group"])
def test_ranks_finish_while_their_launcher_is_stopped(run, opener):
    job = run.adjourn(
        f"""
        group = {opener}("gloo")
        dist.barrier()
        say("READY")
        while not os.path.exists("go"):
            time.sleep(0.01)
        group.close() if group else dist.destroy_process_group()
        """,
        "--close-timeout=1",
    )
    job.wait_for("READY", 2).send(signal.SIGSTOP)
    (run.folder / "go").touch()
    time.sleep(4)
    job.send(signal.SIGCONT).ends(0).never_says("adjourn:")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("node", "number"), [(0, signal.SIGSTOP), (1, signal.SIGTSTP)], ids=["server", "other"]
)
def test_a_node_whose_launcher_is_stopped_is_not_lost(run, node, number):
    jobs = static(run, WAITS, "--node-timeout=3")
    for job in jobs:
        job.wait_for("READY")
    jobs[node].send(number)
    time.sleep(9)
    jobs[node].send(signal.SIGCONT)
    (run.folder / "go").touch()
    all_end_alike(jobs, 0)


@pytest.mark.slow
def test_a_debuggers_prompt_is_no_stall(run):
    job = run.adjourn(
        """
        dist.init_process_group("gloo")
        dist.barrier()
        if rank == 0:
            breakpoint()
        dist.barrier()
        """,
        "--hang-timeout=3",
        stdin=subprocess.PIPE,
    )
    job.wait_for("(Pdb)")
    time.sleep(6)
    with job.process.stdin as prompt:
        prompt.write(b"continue\n")
    job.ends(0).never_says("adjourn:")


@pytest.mark.slow
def test_a_rank_that_a_native_debugger_holds_is_no_stall(run):
    job = run.adjourn(WAITS.replace('say("READY"', 'rank or say("READY"'), "--hang-timeout=4")
    (rank,) = ranks_of(job, 1)
    ptrace, attach, detach = ctypes.CDLL(None).ptrace, 16, 17
    if ptrace(attach, rank.pid, None, None):
        (run.folder / "go").touch()
        job.ends(0)
        pytest.skip("needs ptrace")
    os.waitpid(rank.pid, 0)
    time.sleep(7)
    ptrace(detach, rank.pid, None, None)
    (run.folder / "go").touch()
    job.ends(0).never_says("adjourn:")
