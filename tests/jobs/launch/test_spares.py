"""Spare nodes: three nodes and a spare in network namespaces, and smaller jobs on loopback."""

import contextlib
import json
import signal
import time

import psutil
import pytest
from harness import events_in, free_port, until
from node_jobs import c10d, kill_node, signal_node
from resets import connections, drop
from spare_jobs import TRAIN, Cluster

pytestmark = pytest.mark.slow
PATIENT = "--node-timeout=600"  # so a death that is not seen at once fails the test


@pytest.mark.parametrize("victim", [pytest.param(1, marks=pytest.mark.extra), 0])
def test_a_spare_takes_the_place_of_a_killed_node_and_all_use_their_standbys(
    fresh, network, victim
):
    cluster = Cluster(fresh, network, PATIENT)
    (spare,), dead = cluster.spares, cluster.nodes[victim]
    left = [job for job in (*cluster.nodes, spare) if job is not dead]
    standbys = [fresh.ready_standbys(job, 1)[0].process for job in left]
    fresh.command("status").ends(0).says("a spare node", "standby for local rank 0")
    shown = fresh.command("status", left[0].process.pid).ends(0)
    shown.says(f"spare node on {cluster.name(spare)}")
    assert json.loads(fresh.command("status", spare.process.pid, "--json").ends(0).output)["spare"]
    kill_node(dead)
    for job in left:
        job.wait_for("attempt 1 trains").says("no step is lost")
    assert all(standby.is_alive() for standby in standbys)
    cluster.ends_equal(left)
    assert cluster.ranks(spare) == [victim]
    left[0].says(f"lost node {victim}", f"takes the place of node {victim} on {cluster.name(dead)}")
    log = events_in(fresh.folder / f"events-{cluster.hosts[left[0]]}")
    assert [(each["event"], each["host"]) for each in log if "node_" in each["event"]] == [
        ("node_left", cluster.name(dead)),
        ("node_joined", cluster.name(spare)),
    ]


@pytest.mark.parametrize("victim", [2, pytest.param(0, marks=pytest.mark.extra)])
@pytest.mark.parametrize("fate", ["frozen", pytest.param("cut off", marks=pytest.mark.extra)])
def test_a_silent_node_is_replaced_and_does_not_train_on(run, network, fate, victim):
    cluster = Cluster(run, network, "--node-timeout=4")
    lost = cluster.nodes.pop(victim)
    if fate == "frozen":
        signal_node(lost, signal.SIGSTOP)
    else:
        network.plug(cluster.hosts[lost], False)
    cluster.spares[0].wait_for("attempt 1 trains")
    if fate == "frozen":
        signal_node(lost, signal.SIGCONT)
    lost.ends(69 if fate == "frozen" else 1).never_says("attempt 1")
    cluster.ends_equal(cluster.nodes + cluster.spares)


def test_a_short_outage_uses_no_spare(run, network):
    cluster = Cluster(run, network)
    network.plug(cluster.hosts[cluster.nodes[1]], False)
    network.plug(cluster.hosts[cluster.spares[0]], False)
    time.sleep(5)
    for host in cluster.hosts.values():
        network.plug(host, True)
    cluster.ends_equal(cluster.nodes, idle=cluster.spares)
    cluster.nodes[0].never_says("lost node", "attempt 1")


@pytest.mark.parametrize("second", ["the spare", pytest.param("node 0", marks=pytest.mark.extra)])
def test_a_second_fault_during_the_swap(run, network, second):
    """The health checks hold the swap up, until the second node has been killed."""
    check = "--health-check=! test -e slow || { until test -e go; do sleep 0.02; done; }"
    cluster = Cluster(run, network, "--node-timeout=6", check, spares=2)
    (run.folder / "slow").touch()
    kill_node(cluster.nodes.pop())
    for job in cluster.nodes:
        job.wait_for("meeting the other nodes again")
    if second == "node 0":
        kill_node(cluster.nodes.pop(0))
    (run.folder / "go").touch()
    if second == "the spare":
        called = until(lambda: [j for j in cluster.spares if "takes over" in j.output], "a call")[0]
        kill_node(called)
        cluster.spares.remove(called)
    cluster.nodes[0].wait_for(" trains", 2)
    used = [job for job in cluster.spares if "takes over" in job.output]
    cluster.ends_equal(cluster.nodes + used, idle=set(cluster.spares) - set(used))


def test_resets_are_no_loss_and_a_spare_that_is_not_needed_exits_with_the_jobs_status(run):
    name = run.write("while not os.path.exists('finish'): time.sleep(0.02)\nsys.exit(7)")
    port = free_port()
    jobs = [c10d(run, name, port, 2, "--rdzv-conf=keep_alive_interval=1") for _ in range(3)]
    (spare,) = until(lambda: [job for job in jobs if "is a spare" in job.output], "a spare")
    sockets = (each for job in jobs for p in job.processes() for each in p.net_connections("tcp"))
    ports = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
    for connection in connections(jobs, ports):
        with contextlib.suppress(OSError):  # it was only a question to a responder
            assert drop(*connection)
    time.sleep(3)  # for elastic's keep-alives
    (run.folder / "finish").touch()
    for job in jobs:
        job.ends(7).never_says("lost node")
    spare.says("the job has ended without this node: rank")
    assert spare.report["exit_code"] == 7


def test_a_node_that_comes_late_gets_the_vacant_rank(run, network):
    cluster = Cluster(run, network, PATIENT, "--rdzv-conf=keep_alive_max_attempt=999", spares=0)
    kill_node(dead := cluster.nodes.pop(0))
    cluster.nodes[0].wait_for("meeting the other nodes again")
    late = cluster.start(cluster.hosts[dead]).wait_for("attempt 1 trains")
    cluster.ends_equal([late, *cluster.nodes])


# The node that the test names lets all others into elastic's next round before itself.
COMES_LAST = """
    import os, socket
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _Action, _RendezvousJoinOp
    join = _RendezvousJoinOp.__call__
    def join_last(self, context, deadline):
        action = join(self, context, deadline)
        if context.state.complete or not os.path.exists(f"last-{socket.gethostname()}"):
            return action
        open("is-waiting", "w").close()
        return _Action.SYNC if action is _Action.ADD_TO_PARTICIPANTS else action
    _RendezvousJoinOp.__call__ = join_last
"""


def test_newcomers_do_not_take_the_place_of_a_node_that_has_the_state(run, network):
    run.write(COMES_LAST, "site/sitecustomize.py", prelude="")
    env = {"PYTHONPATH": str(run.folder / "site")}
    cluster = Cluster(run, network, PATIENT, nodes="2", env=env)
    (spare,), (dead, survivor) = cluster.spares, cluster.nodes
    (run.folder / f"last-{cluster.name(survivor)}").touch()
    spare.send(signal.SIGTERM).ends(143)
    kill_node(dead)
    until((run.folder / "is-waiting").exists, "the survivor's wait")
    new = [cluster.start(cluster.hosts[job]) for job in (dead, spare)]
    survivor.wait_for("attempt 1 trains").says("no step is lost")
    (idle,) = [job for job in new if "attempt 1" not in job.output]
    idle.wait_for("is a spare")
    cluster.ends_equal([survivor, *set(new) - {idle}], idle=[idle])


def test_a_spare_starts_no_second_job_beside_one_that_is_paused(run, network):
    quick = "--rdzv-conf=keep_alive_interval=1,last_call_timeout=5"
    cluster = Cluster(run, network, quick, nodes="1:2")
    for job in cluster.nodes:
        job.send(signal.SIGSTOP)
    cluster.spares[0].ends(1).says("may still be training").never_says("attempt 0")
    for job in cluster.nodes:
        job.send(signal.SIGCONT)
    cluster.ends_equal(cluster.nodes)


def test_a_spares_rank_has_its_own_variables_and_log_file(fresh, network):
    fresh.write(
        "import os\nprint('imported')\nNODE = os.environ['GROUP_RANK']", "library.py", prelude=""
    )
    source = "    import library; say('node', library.NODE, os.environ['TORCHELASTIC_ERROR_FILE'])"
    flags = "--tee=3", "--log-dir=logs", "--events=shared"
    cluster = Cluster(fresh, network, PATIENT, *flags, source=source + TRAIN)
    (spare,) = cluster.spares
    standby = fresh.ready_standbys(spare, 1)[0].process
    kill_node(cluster.nodes.pop())
    spare.wait_for("attempt 1 trains").says("]:imported", "]:node 2 ", "attempt_1/0/error.json")
    assert standby.is_alive()
    idle = cluster.start(3).wait_for("is a spare").send(signal.SIGTERM).ends(143)
    idle.says("interrupted by SIGTERM").never_says("attempt 1")
    (fresh.folder / "finish").touch()
    for job in *cluster.nodes, spare:
        job.ends(0).says("]:equal")
    cluster.server.kill_all()
    told = fresh.command("report", "shared").ends(0)
    told.says("succeeded: 2 attempts, 1 failure").never_says("interrupted")
