"""A connection to the store that is dropped costs nothing."""

import sys

import pytest
from harness import until
from node_jobs import all_end_alike, static
from resets import connections, drop

SOURCE = """
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    for turn in adjourn.attempts(2, on=KeyError):
        with turn as group:
            dist.barrier()
            say("READY", attempt, os.environ["MASTER_PORT"])
            while not os.path.exists(f"go{attempt}"):
                time.sleep(0.01)
            order = open(f"go{attempt}").read()
            assert rank == 0 or order != "fail", "bad batch"
            if rank == 1 and order == "retry" and not group.last_cause:
                raise KeyError
            dist.barrier()
"""


def ready(jobs, attempt):
    """Gives the port of that attempt's store."""
    for job in jobs:
        job.wait_for(f"READY {attempt}")
    return int(next(line for line in jobs[0].lines if f"READY {attempt}" in line).split()[-1])


def go(run, attempt, order=""):
    (run.folder / "order").write_text(order)
    (run.folder / "order").rename(run.folder / f"go{attempt}")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs pidfd_getfd")
@pytest.mark.parametrize(
    "then",
    [
        pytest.param("finish", marks=pytest.mark.extra),
        pytest.param("retry", marks=pytest.mark.extra),
        "fail",
    ],
)
def test_each_connection_is_dropped_in_turn(run, then):
    jobs = static(run, SOURCE, "--max-restarts=1", "--node-timeout=10")
    ports = set()
    for attempt in range(2 if then == "fail" else 1):
        ports.add(ready(jobs, attempt))
        # A launcher has one for requests, the log and the heartbeat, and a rank has torch's too.
        until(lambda: len(connections(jobs, ports)) >= 12, "the connections")
        for each in connections(jobs, ports):
            assert drop(*each)
        go(run, attempt, "" if attempt else then)
    causes = [entry["cause"] for entry in all_end_alike(jobs, 0)["attempts"]]
    assert [cause["ranks"] for cause in causes[:-1]] == ([] if then == "finish" else [[1]])
    for job in jobs:
        job.never_says("internal error")


@pytest.mark.slow
def test_the_heartbeat_outlives_an_error_while_it_reconnects(run):
    run.write(
        """
        import os, sys
        from adjourn._cli import main
        from adjourn._torch import stores
        another, failed = stores.another, []
        def flaky(store):
            if os.path.exists("dropped") and len(failed) < 2:
                failed.append(1)
                open("failed", "w").close()
                raise RuntimeError("Connection reset by peer")
            return another(store)
        stores.another = flaky
        sys.exit(main(sys.argv[2:]))
        """,
        "flaky.py",
        prelude="",
    )
    source = "say('READY 0', os.environ['MASTER_PORT'])\nwhile not os.path.exists('go0'): time.sleep(0.01)"
    jobs = static(run, source, "--node-timeout=4", before=[(), (sys.executable, "flaky.py")])
    ports = {ready(jobs, 0)}
    until(lambda: len(connections(jobs[1:], ports)) >= 4, "the connections")
    (run.folder / "dropped").touch()
    for each in connections(jobs[1:], ports):
        assert drop(*each)
    until((run.folder / "failed").exists, "the failed reconnection")
    with pytest.raises(AssertionError, match="gave up"):
        until(lambda: jobs[0].process.poll() is not None, "a loss that must not come", 6)
    go(run, 0)
    all_end_alike(jobs, 0)
