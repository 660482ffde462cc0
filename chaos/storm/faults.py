"""The storm's process injects these faults into a job. Each returns the causes that may be blamed.

A fault with no cause must not fail the job at all.
"""

import contextlib
import signal
import time
from typing import NamedTuple

import resets
import runner
from job import NODE_TIMEOUT
from runner import is_alive, send
from usage import listening_ports

from adjourn._launch import registry

PHASES = {
    "plain": ["start-up", "init", "training", "checkpoint", "teardown"],
    "kept": ["start-up", "init", "restore", "restore", *["training"] * 6],
}
KINDS = {signal.SIGUSR2: "exception", signal.SIGSTOP: "stall"}


class Blame(NamedTuple):
    """Each cause is a kind and its ranks. Any of them may come first, and each at most once."""

    causes: list[tuple[str, list[int]]]
    may_pass: bool = False  # the job may also get over it with no failure


def aim(job, rng):
    """Waits for a random moment. Gives the ranks in a random order; the first is at that moment."""
    ranks = rng.sample(range(job.options.ranks), job.options.ranks)
    phase = rng.choice(PHASES[job.options.script])
    count = rng.randint(1, 4) if phase == "training" else 1

    def has_come():
        seen = job.seen[ranks[0]]
        # A retry has no start-up, and a rank that skipped the last block has reported no init.
        is_past = job.attempt.retries and (phase == "start-up" or (phase == "init" and seen))
        return len(job.ranks) == len(ranks) and (is_past or seen.count(phase) >= count)

    job.until(has_come, f"{phase} of rank {ranks[0]} in {job.attempt}")
    time.sleep(rng.random() * rng.choice([0.002, 0.01, 0.01, 0.05]))
    return ranks


def until_training(job):
    """Until every rank has made two more steps, all in one attempt."""
    job.until(lambda: True, "news")
    attempt, ranks = job.attempt, range(job.options.ranks)
    before = [job.seen[rank].count("training") for rank in ranks]

    def trains():
        made = [job.seen[r].count("training") - before[r] * (job.attempt == attempt) for r in ranks]
        return min(made) >= 2

    job.until(trains, f"training after {attempt}")


def aim_at_training(job, rng):
    until_training(job)
    return aim(job, rng)


def hit(job, rank, number):
    send([job.ranks[rank]], number)
    return KINDS.get(number, "signal"), [rank]


def _crash_signal(job):
    """A node would be left out for its second SIGSEGV."""
    return signal.SIGFPE if job.options.nodes > 1 else signal.SIGSEGV


def hit_any(job, rng, rank):
    return hit(job, rank, rng.choice([signal.SIGUSR2, signal.SIGKILL, _crash_signal(job)]))


def exception(job, rng):
    return Blame([hit(job, aim(job, rng)[0], signal.SIGUSR2)])


def kill(job, rng):
    return Blame([hit(job, aim(job, rng)[0], signal.SIGKILL)])


def crash(job, rng):
    return Blame([hit(job, aim(job, rng)[0], _crash_signal(job))])


def stall(job, rng):
    return Blame([hit(job, aim(job, rng)[0], signal.SIGSTOP)])


def pair(job, rng):
    """Two ranks at once, or the second while the job recovers from the first."""
    first, second = aim(job, rng)[:2]
    causes = [hit_any(job, rng, first)]
    time.sleep(rng.random() * rng.choice([0, 0.05]))
    return Blame([*causes, hit_any(job, rng, second)])


def _keeper_of(job, rank):
    launcher = job.launcher_of(rank)
    return next(each for each in job.ranks[rank].parents() if each.ppid() == launcher.pid)


def keeper(job, rng):
    send([_keeper_of(job, aim_at_training(job, rng)[0])], signal.SIGKILL)
    return Blame([("lost", [])])


def helper(job, rng):
    """The fork server or a standby is killed, and then a rank."""
    rank = aim_at_training(job, rng)[0]
    parent = _keeper_of(job, rank)

    def helpers():
        return [each for each in parent.children() if each not in job.ranks.values()]

    job.until(helpers, "fork server or standby")
    time.sleep(rng.random() * rng.choice([0.01, 3]))
    send(rng.sample(helpers(), 1), signal.SIGKILL)
    return Blame([hit_any(job, rng, rank)])


def standbys_ready(job, rng):
    """The other faults mostly come before that."""

    def are_ready():
        time.sleep(0.1)
        found = [each for path, _ in job.records() for each in registry.read_standbys(str(path))]
        ours = [each for each in found if each.process.pid not in pids]
        return sum(each.is_ready for each in ours) >= job.options.ranks

    rank = aim_at_training(job, rng)[0]
    pids = {each.pid for each in job.ranks.values()}
    job.until(are_ready, "ready standbys", more_seconds=900)  # on busy cores they are held back
    return Blame([hit(job, rank, signal.SIGKILL)])


def pause(job, rng):
    """The whole job for longer than its timeouts, a launcher alone, or a rank for a moment."""
    rank = aim_at_training(job, rng)[0]
    everything = [process for each in job.launchers for process in each.processes()]
    paused, seconds = rng.choice(
        [
            (everything, job.hang_timeout + 1),
            ([job.launcher_of(rank)], 0.3 * job.hang_timeout),
            ([job.ranks[rank]], 0.3 * job.hang_timeout),
        ]
    )
    send(paused, signal.SIGSTOP)
    time.sleep(seconds * rng.choice([0.1, 1]))
    send(paused, signal.SIGCONT)
    return Blame([], may_pass=True)


def _drop(connection):
    with contextlib.suppress(OSError):  # it has been closed meanwhile
        resets.drop(*connection)


def store_connections(job, rng):
    """As a firewall would drop them: those to a store, to the rendezvous or to a responder."""
    aim_at_training(job, rng)
    found = resets.connections(job.members, listening_ports(job.members) | {job.port})
    for connection in rng.sample(found, rng.randint(1, len(found))):
        _drop(connection)
    return Blame([], may_pass=True)


def rank_connection(job, rng):
    """One of gloo's, or one that carries `keep()`'s notes. Only its two ends may be blamed."""
    aim_at_training(job, rng)
    ranks = {process.pid: rank for rank, process in job.ranks.items()}
    found = [
        (connection, server)
        for server, process in job.ranks.items()
        for connection in resets.connections(job.members, listening_ports([process]))
    ]
    connection, server = rng.choice(found)
    _drop(connection)
    ends = server, ranks[connection[0]]
    return Blame([("exception", [rank]) for rank in ends], may_pass=True)


def _lose_node(job, rng, spares_node_0, strike):
    """Calls `strike` with a node's processes, and returns its launcher, those and its ranks."""
    ranks, each = aim(job, rng), job.options.ranks // job.options.nodes
    rank = next(rank for rank in ranks if rank >= each * spares_node_0)
    launcher, first = job.launcher_of(rank), rank - rank % each
    processes, lost = launcher.processes(), list(range(first, first + each))
    strike(processes)
    job.launchers.remove(launcher)
    job.lost = [job.ranks[rank] for rank in lost]
    return launcher, processes, lost


def node(job, rng, spares_node_0=True):
    launcher, _, lost = _lose_node(job, rng, spares_node_0, runner.kill)
    job.until(launcher.has_exited, "end of the killed launcher")
    job.add_launcher()
    return Blame([("lost", lost)])


def any_node(job, rng):
    return node(job, rng, spares_node_0=False)


def frozen_node(job, rng):
    """It thaws once it has been replaced, and must then leave."""
    before = job.attempt
    launcher, processes, lost = _lose_node(job, rng, True, lambda some: send(some, signal.SIGSTOP))
    job.add_launcher()
    time.sleep(NODE_TIMEOUT)
    job.until(lambda: job.attempt.first > before.first, "attempt without the frozen node")
    send(processes, signal.SIGCONT)
    job.until(lambda: launcher.has_exited() and not any(map(is_alive, processes)), "node's end")
    job.check(launcher.exit_code == 69, f"the replaced node exited with {launcher.exit_code}")
    return Blame([("lost", lost)])


def drain(job, rng, spares_node_0=True):
    """One node is asked to stop. It must hand over to the spare, and nothing may be blamed."""
    job.until(job.has_spare, "spare")
    first = job.options.ranks // job.options.nodes * spares_node_0
    before, launcher = job.attempt, job.launcher_of(next(r for r in aim(job, rng) if r >= first))
    send([launcher], rng.choice([signal.SIGTERM, signal.SIGUSR1]))
    job.launchers.remove(launcher)
    job.until(launcher.has_exited, "end of the drained launcher")
    job.check(launcher.exit_code == 143, f"the drained node exited with {launcher.exit_code}")
    job.add_launcher()
    job.until(lambda: job.attempt.first > before.first, "attempt without the drained node")
    job.stopped_at.clear()
    return Blame([], may_pass=True)


def any_drain(job, rng):
    return drain(job, rng, spares_node_0=False)


def preemption(job, rng):
    """The job stops and is submitted again. Once it trains, all ranks stop at one step."""
    if trains := rng.random() < 0.7:
        until_training(job)
    rank = aim(job, rng)[0]
    targets = [job.ranks[rank]] if trains and rng.random() < 0.5 else job.members
    stop(job, targets, rng.choice([signal.SIGTERM, signal.SIGUSR1]), trains)
    job.submit()
    until_training(job)
    return Blame([], may_pass=True)


def stop(job, targets, number, trains):
    send(targets, number)
    job.until_ended(143)
    steps = list(job.stopped_at.values())
    job.check(len(set(steps)) <= 1, f"the ranks have stopped at steps {steps}")
    job.check(not trains or len(steps) == job.options.ranks, "not every rank has stopped cleanly")
    failures = [job.failures[each.pid] for each in job.members]
    job.check(not any(failures), f"a request to stop has led to {failures}")


def weights(options, is_late):
    """How often each fault comes. Those that end node 0's launcher wait for the last fifth."""
    keeps, forks = options.script == "kept", options.start_method == "forkserver"
    has_nodes, on_gloo = options.nodes > 1, options.backend == "gloo"
    return {
        exception: 35,
        kill: 20,
        crash: 10,
        pair: 20 * (options.ranks > 2 or not keeps),  # one rank must be left with the state
        stall: 1,
        keeper: 0.3 if forks else 2,
        helper: 0.3 if forks else 6,
        standbys_ready: 0 if forks else 15,
        pause: 2,
        store_connections: 4 * keeps,  # a group's init needs its connection, under torchrun too
        rank_connection: 3 * (keeps and on_gloo),
        node: 8 * has_nodes,
        frozen_node: 1 * has_nodes,
        any_node: 15 * (has_nodes and is_late),
        drain: 8 * has_nodes,
        any_drain: 15 * (has_nodes and is_late),
        preemption: 10 * (keeps and is_late),
    }
