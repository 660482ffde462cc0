"""Naming the rank that the others wait for. `make chaos-stragglers` times it."""

import json
import signal

import pytest
from harness import ROOT, events_in, free_port, until

JOB = ROOT / "chaos" / "straggler_job.py"
LINE = next(n for n, text in enumerate(JOB.read_text().splitlines(), 1) if "the slow line" in text)

pytestmark = pytest.mark.slow


def stop(run, *jobs):
    (run.folder / "stop").touch()
    for job in jobs:
        job.ends(0).never_says("internal error in")


def test_a_rank_on_another_node_is_named_once_and_status_shows_the_waits(run):
    flags = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    program = JOB, "code", "--slow=2", "--by=1"
    env = {"OMP_NUM_THREADS": "1"}  # which a node of one rank would not get
    jobs = [
        run.launch(*flags, f"--node-rank={n}", f"--events=log{n}", *program, ranks=2 - n, env=env)
        for n in range(2)
    ]
    jobs[1].wait_for("straggler: the others keep waiting for rank 2 (host")
    shown = json.loads(run.command("status", jobs[0].process.pid, "--json").ends(0).output)
    shares = {row["rank"]: row["wait_share"] for row in shown["ranks"]}
    assert shares[2] < min(shares[0], shares[1])
    run.command("status", jobs[1].process.pid).ends(0).says("spent waiting for other ranks")
    stop(run, *jobs)
    jobs[0].says(f"in its own code, at straggler_job.py:{LINE}")
    (event,) = (each for each in events_in(run.folder / "log1") if each["event"] == "straggler")
    assert event["ranks"] == [2] and 0.12 < event["lost_share"] < 0.7


@pytest.mark.parametrize(
    ("form", "where"),
    [
        ("loader", "in its DataLoader"),
        pytest.param("fsdp", "in its own code", marks=pytest.mark.extra),
    ],
)
def test_where_the_time_goes(fresh, form, where):
    job = fresh.launch("--max-restarts=1", JOB, form, "--slow=1", "--by=1")
    fresh.ready_standbys(job, 2)
    stop(
        fresh, job.wait_for("keep waiting for rank 1").says(f"Rank 1 spends the extra time {where}")
    )


@pytest.mark.parametrize("form", ["saver", pytest.param("pipeline", marks=pytest.mark.extra)])
def test_a_rank_that_waits_least_may_be_no_straggler(run, form):
    debug = run.folder / "debug"
    job = run.launch(JOB, form, env={"ADJOURN_DEBUG": str(debug)})
    until(lambda: debug.exists() and "StepsReply" in debug.read_text(), "a suspicion")
    stop(run, job)
    job.never_says("keep waiting for")


def test_ranks_train_on_while_their_launcher_reads_nothing(run):
    source = """
        from adjourn._group import activity; activity.REPORT_SECONDS = 0
        from adjourn._group import watchdog; watchdog._RARE_TICK_AFTER_SECONDS = 0
        activity._PAUSE_SECONDS = 0.001, 0.002
        with adjourn.process_group() as group:
            say("READY")
            while not os.path.exists("go"):
                time.sleep(0.01)
            for _ in range(500):
                time.sleep(0.01)
                dist.all_reduce(torch.ones(1))
            with group.uninterrupted():
                say("saved")
    """
    job = run.adjourn(source, ranks=1).wait_for("READY").send(signal.SIGSTOP)
    (run.folder / "go").touch()
    job.wait_for("saved").send(signal.SIGCONT).ends(0)
