"""A slice of each storm of `chaos/kept.py`, and nodes that have addresses of their own."""

import signal
import sys

import pytest
from harness import ROOT, free_port
from kept_jobs import ends_equal, lines_of_keep, toy_script
from namespaces import ENVIRONMENT, new_network
from node_jobs import c10d, static

STORMS = {
    "ddp": "ddp --faults=8",
    "accumulate": "accumulate --faults=8",
    "fsdp2": "fsdp2 --faults=6",
    "lost node": "ddp --faults=4 --lost-nodes=1",
    "lost node of fsdp2": "fsdp2 --faults=3 --lost-nodes=1",
}
EXTRA = "ddp", "accumulate", "fsdp2", "lost node of fsdp2"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.extra] * (n in EXTRA)) for n in STORMS]
)
def test_a_storm(run, name):
    job = run.start(sys.executable, ROOT / "chaos" / "kept.py", *STORMS[name].split())
    job.ends(0, seconds=400).says("weights equal")


@pytest.mark.slow
def test_a_node_whose_ranks_all_died_fetches_the_state_over_the_network(run):
    source = """
        from toy import *
        dist.init_process_group("gloo")
        objects = build()
        state = adjourn.keep(**objects, every=100)  # a snapshot would make the fetch needless
        def at(moment, step):
            if (moment, step, rank) == ("committed", 3 + 2 * attempt, attempt):
                kill()
        train(objects, state, 8, at)
        check(objects, 8)
        dist.destroy_process_group()
    """
    toy_script(run, "")
    with new_network() as network:
        network.build(2)
        # Debian maps a machine's own name to loopback.
        for host, address in enumerate(["127.0.1.1", "10.77.0.1"]):
            (run.folder / f"hosts{host}").write_text(
                f"127.0.0.1 localhost\n{address} host0\n10.77.0.2 host1\n"
            )
        before = [network.on(host, run.folder / f"hosts{host}") for host in range(2)]
        for job in static(
            run, source, "--max-restarts=2", host="host0", before=before, env=ENVIRONMENT
        ):
            ends_equal(job, ranks=1).says(
                "step 4 from memory and a peer's memory; no step is lost",
                "step 6 from memory and a peer's memory; no step is lost",
            )


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.extra)])
def test_a_job_that_grows_and_shrinks_keeps_its_state(run, shard):
    source = f"""
        dist.init_process_group("gloo")
        objects = build(shard={shard})
        state = adjourn.keep(**objects, every={1 if shard else None})
        first, size = state.step, dist.get_world_size()
        last = first + 2 if first and size == 1 else 10**6
        train(objects, state, last, lambda *now: now == ("start", first + 2) and say("TRAINING", size))
        dist.destroy_process_group()
    """
    name, port = toy_script(run, source), free_port()
    flags = "--rdzv-conf=last_call_timeout=1,keep_alive_interval=1", "--node-timeout=3"
    first = c10d(run, name, port, "1:2", *flags).wait_for("TRAINING 1")
    c10d(run, name, port, "1:2", *flags).wait_for("TRAINING 2").send(signal.SIGKILL).ends(-9)
    grown, shrunk = lines_of_keep(first.ends(0))
    assert "a peer's memory" in grown and "not exact: the world size was 1" in grown
    assert "the world size was 2" in shrunk and (shard or "no step is lost" in shrunk)
