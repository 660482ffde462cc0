"""The store protocol with thousands of simulated ranks, against a real store.

A rank here is a thread with two connections, which runs adjourn's own store client, probe and diagnosis.
It has no gloo group. Each process holds few ranks, or we would measure their fight for the GIL.
A second table, from keep_scale.py, has what `keep()` exchanges and opens at those sizes.
"""

import gc
import multiprocessing
import resource
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from adjourn._control.store_client import StoreClient, StoreLog
from adjourn._group import probes
from adjourn._launch.agent import watches
from adjourn._model import codec, render, stragglers, timeouts
from adjourn._model.cause import Cause
from adjourn._model.deadlock import diagnose
from adjourn._model.log_entries import FIRST_PROBE, SECOND_PROBE, Outcome, StatusProbe
from adjourn._model.rank_status import FINISHED, WAITING, GroupInfo, Op, RankStatus
from adjourn._model.stragglers import Tally
from adjourn._torch import stores

timeouts.KEEP_ALIVE_SECONDS = 3600  # its requests would be counted with the protocol's

RANKS_A_PROCESS = 32
RANKS_A_NODE = 8
REPEATS = 9
SIZES = 64, 512, 4096
FORK = multiprocessing.get_context("fork")


class Counted:
    """Torch's client, which notes the time of each request."""

    def __init__(self, store, requests):
        self._store, self._requests = store, requests

    def __getattr__(self, name):
        self._requests.append(time.monotonic())
        return getattr(self._store, name)

    def clone(self):
        return Counted(self._store.clone(), self._requests)


def connect(address, requests):
    client = StoreClient.over(Counted(stores.connect(*address), requests), timeout=600)
    client.set({"warm": "up"})
    client.wait_for("warm")  # so that both connections are open
    return client, requests


def stuck(rank, size):
    call, line = ("barrier", 71) if rank == 7 else ("all_reduce", 58)
    groups, ops = {"0": GroupInfo(f"0-{size - 1}", 1)}, (Op("0", 1, call),)
    return RankStatus(rank, WAITING, call=call, location=f"train.py:{line}", ops=ops, groups=groups)


def live(rank, size, name, client, requests):
    """One rank in one generation. Gives when it had the outcome, and when it made each request."""
    log = StoreLog(client, name, size)
    log.store.join("ready", {rank: ""})
    requests.clear()
    if name.startswith("close"):
        if log.store.join_as_last("finished", rank, size, codec.encode(RankStatus(rank, FINISHED))):
            log.decide(Outcome(sender=rank))
    for slot, entry in log.follow():
        if isinstance(entry, StatusProbe):
            log.add_statuses(f"answers/{slot}", [stuck(rank, size)])
        elif isinstance(entry, Outcome):
            heard = time.monotonic()
            if entry.cause:
                log.add_statuses("stopped", [stuck(rank, size)])
            return heard, requests


def host(ranks, size, address, pipe):
    clients = {rank: connect(address, []) for rank in ranks}
    with ThreadPoolExecutor(len(ranks)) as threads:
        while name := pipe.recv():
            lives = [threads.submit(live, rank, size, name, *clients[rank]) for rank in ranks]
            pipe.send([each.result() for each in lives])


def close(log):
    return None


def failure(log):
    return Cause("exception", (1,), "ValueError")


def deadlock(log):
    for purpose in FIRST_PROBE, SECOND_PROBE:
        proof = diagnose(probes.collect(log, 0, purpose))
    assert proof.complete and proof.cause.ranks == (7,), proof
    return proof.cause


def generation(log, name, pipes, act):
    """The seconds until the last rank had the outcome, the median rank's requests until the
    act and in all, and the cause."""
    for pipe in pipes:
        pipe.send(name)
    while log.store.count("ready") < log.size:
        time.sleep(0.05)
    time.sleep(0.2 + log.size / 5000)  # until all of them listen
    began = time.monotonic()
    if cause := act(log):
        log.decide(Outcome(cause, 0))
    heard, requests = zip(*(result for pipe in pipes for result in pipe.recv()), strict=True)
    before = statistics.median_low(sum(at < began for at in times) for times in requests)
    return max(heard) - began, before, statistics.median_low(map(len, requests)), cause


def summaries(size, address):
    """One round of the nodes' summaries: the requests for each rank, and node 0's seconds."""
    store, requests = connect(address, [])
    store, nodes = store.within(f"summaries.{size}"), []
    for first in range(0, size, RANKS_A_NODE):
        tallies = {
            rank: [Tally(2, 16, 0 if rank == size - 3 else 4, 40, places={"train.py:58": 12})] * 22
            for rank in range(first, first + RANKS_A_NODE)
        }
        nodes.append(stragglers.summarize(0.0, tallies))
    requests.clear()
    for number, summary in enumerate(nodes[1:], 1):
        watches.give_summary(store, number, summary)
    began = time.monotonic()
    suspect = stragglers.find([nodes[0], *watches.take_summaries(store).values()])
    assert suspect.ranks == (size - 3,), suspect
    cells = f"{len(requests) / size:.2f} | {time.monotonic() - began:.3f} s"
    store.close(1)
    return cells


def row(size, address):
    pipes, hosts = [], []
    for first in range(0, size, RANKS_A_PROCESS):
        ours, theirs = FORK.Pipe()
        arguments = range(first, first + RANKS_A_PROCESS), size, address, theirs
        hosts.append(FORK.Process(target=host, args=arguments, daemon=True))
        hosts[-1].start()
        pipes.append(ours)
    store, requests, seconds = connect(address, [])[0], [], []
    for act in close, failure, deadlock:
        names = [f"{act.__name__}.{size}.{number}" for number in range(REPEATS)]
        runs = [generation(StoreLog(store, name, size), name, pipes, act) for name in names]
        seconds.append(statistics.median(run[0] for run in runs))
        requests.append(str(max(run[2] for run in runs)))
    requests.insert(0, str(max(run[1] for run in runs)))
    for pipe, process in zip(pipes, hosts, strict=True):
        pipe.send(None)
        process.join()
    store.close(1)
    lines = len(render.failure(runs[-1][3]).splitlines())
    times = f"{seconds[1]:.3f} s | {seconds[2]:.3f} s"
    return f"| {size} | {', '.join(requests)} | {times} | {lines} | {summaries(size, address)} |"


def serve(listener):
    _server = stores.serve(listener)
    time.sleep(3600)


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 16384), most))
    gc.freeze()
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    FORK.Process(target=serve, args=(listener,), daemon=True).start()
    print(
        "| Simulated ranks | Requests a rank: healthy, close, failure, deadlock | Failure known to all | Deadlock named to all | Lines in the message | Summaries: requests a rank | Straggler found |"
    )
    print("|---|---|---|---|---|---|---|")
    for size in SIZES:
        print(row(size, listener.getsockname()), flush=True)
    import keep_scale

    keep_scale.report(SIZES)
