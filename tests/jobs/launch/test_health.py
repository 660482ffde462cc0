"""Health checks, and leaving a node out."""

import pytest
from harness import events_in, free_port, until
from node_jobs import c10d, kill_node, static
from spare_jobs import Cluster

FAILS_ONCE = """
    say("attempt", attempt := os.environ["TORCHELASTIC_RESTART_COUNT"])
    open("failed", "w").close()
    assert attempt == "1"
"""
WAITS = """
    dist.init_process_group("gloo")
    say("size", dist.get_world_size())
    done = torch.zeros(1)
    while not done:
        time.sleep(0.02)
        if rank == 0 and os.path.exists("raise"):
            os.remove("raise")
            raise ValueError("bad batch")
        done += os.path.exists("finish")
        dist.all_reduce(done)
"""
ILLEGAL = "CUDA error: an illegal memory access was encountered"


def test_a_node_whose_check_fails_at_the_start_runs_nothing(run):
    job = run.adjourn("say('attempt')", "--health-check=echo fan 3 >&2; exit 4")
    job.ends(69).says("left out", "exited with status 4: fan 3").never_says("attempt")
    assert job.report["exit_code"] == 69


@pytest.mark.slow
def test_a_node_that_is_needed_stays_and_a_check_that_cannot_run_is_no_failure(run):
    check = "--health-check=if test -e failed; then exit 1; else nonesuch; fi"
    job = run.adjourn(FAILS_ONCE, "--max-restarts=1", check, ranks=1).ends(0)
    job.says("status 127", "It is ignored", "is needed, so it stays", "attempt 1")


@pytest.mark.slow
def test_a_check_that_hangs_is_ended_with_all_that_it_has_started(run):
    job = run.adjourn("say('attempt')", "--health-check=setsid sleep 1000 & sleep 1000", ranks=1)
    job.ends(0).says("was ended after 30 s", "attempt")


@pytest.mark.slow
def test_a_signal_ends_a_check(run):
    job = run.adjourn("say('attempt')", "--health-check=echo checking; sleep 1000", ranks=1)
    job.wait_for("checking").send(15).ends(143).never_says("attempt")


@pytest.mark.slow
def test_a_check_may_take_longer_than_the_rendezvous(run):
    flags = "--rdzv-conf=join_timeout=8,last_call_timeout=1", "--health-check=sleep 27"
    c10d(run, run.write("say('attempt')"), free_port(), "1:2", *flags).ends(0).says("attempt")


@pytest.mark.slow
def test_the_static_rendezvous_keeps_every_node(run):
    jobs = static(run, FAILS_ONCE, "--max-restarts=1", "--health-check=! test -e failed")
    for job in jobs:
        job.ends(0).says("node 1 on", "is needed, so it stays")


@pytest.mark.slow
def test_a_node_that_serves_the_rendezvous_is_left_out_if_min_allows_and_serves_on(run):
    name, port = run.write(WAITS), free_port()
    settings = "--rdzv-conf=last_call_timeout={},is_host={}"
    check = "--health-check=! test -e sick"
    sick = c10d(run, name, port, "1:2", "--max-restarts=1", settings.format(600, 1), check)
    sound = c10d(run, name, port, "1:2", "--max-restarts=1", settings.format(1, 0))
    sound.wait_for("size 2")
    (run.folder / "sick").touch()
    (run.folder / "raise").touch()
    sound.wait_for("is left out: its --health-check command exited with status 1")
    until(lambda: "size 1" in sound.output.partition("is left out")[2], lambda: sound.output)
    assert sick.process.poll() is None
    (run.folder / "finish").touch()
    sound.ends(0)
    sick.ends(69).says("stays until the job has ended").never_says("size 1")


@pytest.mark.slow
def test_a_spare_that_goes_bad_gets_no_place_and_leaves_a_newer_report_alone(run):
    """It serves the rendezvous, so it stays to the end. Its first check makes it come last."""
    often = "from adjourn._launch.nodes import spares; spares._CHECK_AGAIN_SECONDS = 0.5"
    run.write(often, "site/sitecustomize.py", prelude="")
    name, port = run.write(WAITS), free_port()
    check = "--health-check=until test -e formed; do sleep 0.02; done; ! test -e sick"
    flags = "--rdzv-conf=is_host=1", "--report=shared.json", check
    spare = c10d(run, name, port, "1:2", *flags, env={"PYTHONPATH": "site"})
    flags = "--rdzv-conf=is_host=0,last_call_timeout=10", "--max-restarts=1"
    left, lost = (c10d(run, name, port, "1:2", *flags) for _ in range(2))
    left.wait_for("size 2")
    (run.folder / "formed").touch()
    spare.wait_for("is a spare")
    (run.folder / "sick").touch()
    spare.wait_for("stays until the job has ended")
    (run.folder / "shared.json").write_text("another node's")
    kill_node(lost)
    left.wait_for("size 1")
    (run.folder / "finish").touch()
    left.ends(0)
    spare.ends(69).says("left out of the job").never_says("size 1", "size 2")
    assert (run.folder / "shared.json").read_text() == "another node's"


@pytest.mark.slow
def test_a_spare_replaces_a_node_that_fails_its_check_and_not_one_that_raises(run, network):
    cluster = Cluster(run, network, "--health-check=! test -e sick-$(hostname)")
    raising, sick = cluster.nodes[0], cluster.nodes.pop(1)
    for attempt in 1, 2:
        cluster.make_raise(raising, "CUDA error: device-side assert triggered")
        raising.wait_for(f"attempt {attempt} trains")
    raising.never_says("left out")
    (run.folder / f"sick-{cluster.name(sick)}").touch()
    cluster.make_raise(raising, "bad batch")
    sick.ends(69).says("this node is left out of the job: its --health-check command")
    cluster.spares[0].wait_for("attempt 3 trains")
    cluster.ends_equal(cluster.nodes + cluster.spares)
    log = events_in(run.folder / f"events-{cluster.hosts[raising]}")
    found = [(each["host"], each["excluded"]) for each in log if each["event"] == "node_unfit"]
    assert found == [(cluster.name(sick), True)]


@pytest.mark.slow
def test_an_error_that_follows_the_rank_costs_one_node_only(run, network):
    cluster = Cluster(run, network, "--max-restarts=4", spares=2)
    first = cluster.nodes.pop()
    for attempt in 1, 2:
        cluster.make_raise(first, ILLEGAL)
        cluster.nodes[0].wait_for(f"attempt {attempt} trains")
    first.ends(69).says("2 failures that look like hardware")
    cluster.spares.sort(key=cluster.ranks)
    idle, second = cluster.spares
    for attempt in 3, 4:
        cluster.make_raise(second, ILLEGAL)
        second.wait_for(f"attempt {attempt} trains")
    cluster.ends_equal([*cluster.nodes, second], idle=[idle])
