"""Several launchers, on loopback and in network namespaces of their own."""

import json
import shutil
import signal
import sys
import time

import psutil
import pytest
from harness import free_port
from namespaces import ENVIRONMENT
from node_jobs import all_end_alike, c10d, signal_node, static

TRAIN = """
    dist.init_process_group("gloo")
    size = dist.get_world_size()
    dist.barrier()
    say(f"training at size {size}")
    done = torch.zeros(1)
    while not done:
        time.sleep(0.02)
        done += os.path.exists(f"finish{size}")
        dist.all_reduce(done)
"""
QUICK = "--rdzv-conf=last_call_timeout=2,keep_alive_interval=1"


def test_one_cause_one_count_of_restarts_and_one_report(run):
    jobs = static(
        run,
        """
        names = "RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"
        say("env", *map(os.environ.get, names))
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        dist.init_process_group("gloo")
        if attempt == 0 and rank == 3:
            raise ValueError("bad batch")
        if attempt == 1 and rank == 1:
            dist.all_reduce(torch.ones(1))
        if attempt == 2 and rank == 2:
            sys.exit(7)
        dist.barrier()
        """,
        "--max-restarts=2",
        ranks=(1, 2, 1),
    )
    report = all_end_alike(jobs, 7)
    causes = [(entry["cause"]["kind"], entry["cause"]["ranks"]) for entry in report["attempts"]]
    assert causes == [("exception", [3]), ("mismatch", [1]), ("exit", [2])]
    jobs[1].says("env 2 1 1 4 3 0", "env 1 0 1 4 3 2")
    for job in jobs:
        job.says(
            "rank 3 (host", "failed at train.py:7", "ranks 0, 2-3: barrier", "restarting (2 of 2)"
        )
        assert job.output.count("Traceback") == 1


@pytest.mark.slow
def test_retry_status_and_a_common_stop_across_nodes(run):
    name = run.write(
        """
        for attempt in adjourn.attempts(2):
            with attempt as group:
                assert group.attempt or rank == 0, "bad batch"
                dist.barrier()
                say("READY")
                step = 0
                while not group.should_stop():
                    step += 1
                    time.sleep(0.01 * (1 + rank))
                say("saved at", step)
        """
    )
    port = free_port()
    jobs = [c10d(run, name, port, 2), c10d(run, name, port, 2)]
    for job in jobs:
        job.wait_for("READY")
        sockets = [s for process in job.processes() for s in process.net_connections("inet")]
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    shown = json.loads(run.command("status", jobs[1].process.pid, "--json").ends(0).output)
    assert sorted(row["rank"] for row in shown["ranks"]) == [0, 1]
    jobs[1].send(signal.SIGTERM)
    assert len(all_end_alike(jobs, 143)["attempts"]) == 2
    assert len({next(line for line in job.lines if line.startswith("saved")) for job in jobs}) == 1


@pytest.mark.slow
def test_waiting_says_who_has_joined_and_a_number_that_is_taken_twice_fails_all(run):
    name = run.write(TRAIN)
    flags = ["--nnodes=3", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    first = run.launch(*flags, name).wait_for("1 of 3 nodes have joined: node 0 on")
    second = run.launch(*flags, "--node-rank=1", name)
    first.wait_for("2 of 3").says("Other machines cannot join at 127.0.0.1")
    other_job = run.launch(*flags, "--node-rank=1", run.write(TRAIN, "other.py"))
    other_job.ends(2).says("--node-rank=1 is taken")
    assert first.process.poll() is None and second.process.poll() is None
    third = run.launch(*flags, "--node-rank=1", name)
    for job in first, second, third:
        job.ends(2).says("--node-rank=1 is taken twice", f"(pid {third.process.pid})")


@pytest.mark.slow
def test_two_launchers_that_are_both_node_0(run):
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    first = run.launch(*flags, name := run.write(TRAIN)).wait_for("1 of 2")
    for job in run.launch(*flags, name), first:
        job.ends(2).says("--node-rank=0 is taken twice", "from 0 to 1")


@pytest.mark.slow
def test_a_launcher_with_a_taken_number_does_not_disturb_a_running_job(run):
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    name = run.write(TRAIN)
    nodes = [run.launch(*flags, f"--node-rank={n}", name, ranks=1) for n in range(2)]
    nodes[0].wait_for("training at size 2")
    other = run.launch(*flags, "--nnodes=3", "--node-rank=2", run.write(TRAIN, "other.py"))
    for job in [run.launch(*flags, f"--node-rank={n}", name, ranks=1) for n in range(2)]:
        job.ends(2).says("is taken twice")
    other.ends(2).says("its script is train.py, not other.py")
    (run.folder / "finish2").touch()
    for job in nodes:
        job.ends(0)


@pytest.mark.slow
def test_the_job_grows_and_shrinks(run):
    name, port = run.write(TRAIN), free_port()
    flags = [QUICK, "--node-timeout=3"]
    first = c10d(run, name, port, "1:3", *flags).wait_for("training at size 1")
    second = c10d(run, name, port, "1:3", *flags).wait_for("training at size 2")
    second.send(signal.SIGTERM).ends(143)
    first.wait_for("training at size 1", 2)
    third = c10d(run, name, port, "1:3", *flags).wait_for("training at size 2")
    first.wait_for("training at size 2", 2)
    (run.folder / "finish1").touch()
    third.send(signal.SIGKILL).ends(-9)
    first.ends(0).says("another node has joined", "lost node")


@pytest.mark.slow
def test_a_handler_that_someone_else_registered(run):
    plugin = """
        from torch.distributed.elastic.rendezvous.registry import _create_c10d_handler
        def handler():
            return _create_c10d_handler
    """
    source = (
        plugin
        + """
        from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
        DynamicRendezvousHandler.get_backend = lambda self: "mine"
    """
    )
    run.write(source, "site/mine.py", prelude="")
    run.write("Name: mine\nVersion: 1\n", "site/mine-1.dist-info/METADATA", prelude="")
    run.write(
        "[torchrun.handlers]\nmine = mine:handler\n",
        "site/mine-1.dist-info/entry_points.txt",
        prelude="",
    )
    name = run.write("dist.init_process_group('gloo'); dist.barrier()")
    flags = [
        "--nnodes=2",
        "--rdzv-endpoint=meeting",
        "--rdzv-conf=store_type=file",
        "--local-addr=127.0.0.1",
    ]
    env = {"PYTHONPATH": "site", "GLOO_SOCKET_IFNAME": "lo"}
    all_end_alike(
        [run.launch("--rdzv-backend=mine", *flags, name, ranks=1, env=env) for _ in range(2)], 0
    )
    run.launch("--rdzv-backend=nonesuch", *flags, name).ends(2).says("nonesuch")


def start(run, network, hosts, timeout):
    network.build(hosts)
    options = {"host": "10.77.0.1", "before": [*map(network.on, range(hosts))], "env": ENVIRONMENT}
    jobs = static(run, TRAIN, f"--node-timeout={timeout}", ranks=[1] * hosts, **options)
    return [job.wait_for("training") for job in jobs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fate", "victim"),
    [("killed", 0), ("frozen", 2), ("cut off", 2)]
    + [
        pytest.param(*case, marks=pytest.mark.extra)
        for case in [("killed", 2), ("frozen", 0), ("cut off", 0)]
    ],
)
def test_a_lost_node_is_named_and_nobody_trains_on(run, network, fate, victim):
    jobs = start(run, network, 3, timeout=4)
    if fate == "cut off":
        network.plug(victim, False)
    else:
        signal_node(jobs[victim], signal.SIGSTOP)
    if fate == "killed":
        jobs[victim].kill_all()
    others = [job for job in jobs if job is not jobs[victim]]
    cause = all_end_alike(others, 1)["attempts"][0]["cause"]
    assert (cause["kind"], cause["ranks"]) == ("lost", [victim])
    others[0].says(f"lost node {victim} on host{victim}")
    if fate == "frozen":
        signal_node(jobs[victim], signal.SIGCONT)
    if fate != "killed":
        assert jobs[victim].ends(1).cause["kind"] == "lost"


@pytest.mark.slow
def test_a_pause_and_a_short_outage_are_no_loss(run, network):
    jobs = start(run, network, 2, timeout=16)
    for job in jobs:
        signal_node(job, signal.SIGSTOP)
        time.sleep(2)
        signal_node(job, signal.SIGCONT)
    network.plug(1, False)
    time.sleep(14)  # TCP would not send again until 25 s
    network.plug(1, True)
    time.sleep(3)
    (run.folder / "finish2").touch()
    all_end_alike(jobs, 0)


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Open MPI")
def test_under_mpirun(run):
    name = run.write(
        "with adjourn.process_group() as group: dist.barrier(); say('rank', group.rank, 'of', group.world_size)"
    )
    flags = [
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "oob_tcp_if_include",
        "lo",
        "-np",
        "2",
    ]
    job = run.start(
        "mpirun.openmpi", *flags, sys.executable, name, env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    job.ends(0).says("rank 0 of 2", "rank 1 of 2")
