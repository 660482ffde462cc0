"""The store protocol with thousands of simulated ranks, against a real store.

A rank here is a thread with two connections, which runs adjourn's own board, probe and diagnosis.
It has no gloo group. Each process holds few ranks, or we would measure their fight for the GIL.
"""

import gc
import multiprocessing
import resource
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from adjourn._control.store_log import Board
from adjourn._group.monitor import probe
from adjourn._model import codec, deadlock, event, render
from adjourn._model.cause import Cause
from adjourn._model.event import Event
from adjourn._model.snapshot import FINISHED, WAITING, Membership, Op, Snapshot
from adjourn._torch import stores

RANKS_A_PROCESS = 32
REPEATS = 9
FORK = multiprocessing.get_context("fork")


class Counted:
    def __init__(self, store, requests):
        self._store, self._requests = store, requests

    def __getattr__(self, name):
        self._requests.append(time.monotonic())
        return getattr(self._store, name)


def stuck(rank, size):
    call, line = ("barrier", 71) if rank == 7 else ("all_reduce", 58)
    groups, ops = {"0": Membership(f"0-{size - 1}", 1)}, (Op("0", 1, call),)
    snapshot = Snapshot(
        rank, WAITING, call=call, location=f"train.py:{line}", ops=ops, groups=groups
    )
    return codec.encode(snapshot)


def live(rank, size, name, connections):
    """One rank in one generation. Gives when it had the verdict, and when it made each request."""
    board, requests = Board(connections[0], name, size), []
    board.store.add("ready", 1)
    board.store = Counted(board.store, requests)
    board.spare_connections = [Counted(connections[1], requests)]
    if name.startswith("close"):
        if board.enlist("departed", [codec.encode(Snapshot(rank, FINISHED))]) == size:
            board.decide(Event(event.VERDICT, rank))
    for slot, entry in board.follow():
        if entry.type == event.PROBE:
            board.enlist(f"answers/{slot}", [stuck(rank, size)])
        elif entry.type == event.VERDICT:
            heard = time.monotonic()
            if entry.cause:
                board.enlist("stopped", [stuck(rank, size)])
            return heard, requests


def host(ranks, size, address, pipe):
    connections = {rank: [stores.connect(*address) for _ in range(2)] for rank in ranks}
    with ThreadPoolExecutor(len(ranks)) as threads:
        while name := pipe.recv():
            lives = [threads.submit(live, rank, size, name, connections[rank]) for rank in ranks]
            pipe.send([each.result() for each in lives])


def close(board):
    return None


def failure(board):
    return Cause("exception", (1,), "ValueError")


def deadlock(board):
    for purpose in event.FIRST_LOOK, event.SECOND_LOOK:
        proof = deadlock.diagnose(probe.survey(board, 0, purpose))
    assert proof.complete and proof.cause.ranks == (7,), proof
    return proof.cause


def generation(board, name, pipes, act):
    """The seconds until the last rank had the verdict, the median rank's requests until the
    act and in all, and the cause."""
    for pipe in pipes:
        pipe.send(name)
    while board.store.add("ready", 0) < board.size:
        time.sleep(0.05)
    time.sleep(0.2 + board.size / 5000)  # until all of them listen
    began = time.monotonic()
    if cause := act(board):
        board.decide(Event(event.VERDICT, 0, cause))
    heard, requests = zip(*(result for pipe in pipes for result in pipe.recv()), strict=True)
    before = statistics.median_low(sum(at < began for at in times) for times in requests)
    return max(heard) - began, before, statistics.median_low(map(len, requests)), cause


def row(size, address):
    pipes, hosts = [], []
    for first in range(0, size, RANKS_A_PROCESS):
        ours, theirs = FORK.Pipe()
        arguments = range(first, first + RANKS_A_PROCESS), size, address, theirs
        hosts.append(FORK.Process(target=host, args=arguments, daemon=True))
        hosts[-1].start()
        pipes.append(ours)
    store, requests, seconds = stores.connect(*address), [], []
    for act in close, failure, deadlock:
        names = [f"{act.__name__}.{size}.{number}" for number in range(REPEATS)]
        runs = [generation(Board(store, name, size), name, pipes, act) for name in names]
        seconds.append(statistics.median(run[0] for run in runs))
        requests.append(str(max(run[2] for run in runs)))
    requests.insert(0, str(max(run[1] for run in runs)))
    for pipe, process in zip(pipes, hosts, strict=True):
        pipe.send(None)
        process.join()
    lines = len(render.tell(runs[-1][3]).splitlines())
    return f"| {size} | {', '.join(requests)} | {seconds[1]:.3f} s | {seconds[2]:.3f} s | {lines} |"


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
        "| Simulated ranks | Requests a rank: healthy, close, failure, deadlock | Failure known to all | Deadlock named to all | Lines in the account |"
    )
    print("|---|---|---|---|---|")
    for size in 64, 512, 4096:
        print(row(size, listener.getsockname()), flush=True)
