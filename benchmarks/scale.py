"""The store protocol with thousands of simulated ranks, against a real store.

A rank here is a thread with a listening connection of its own, which runs adjourn's own board,
probe and diagnosis. It has no process and no gloo group, and all ranks share one GIL.
"""

import collections
import multiprocessing
import resource
import socket
import threading
import time

from torch.distributed import PrefixStore

from adjourn._group import inquest
from adjourn._group.board import Board
from adjourn._model import account, codec, diagnosis, event
from adjourn._model.cause import Cause
from adjourn._model.event import Event
from adjourn._model.snapshot import FINISHED, WAITING, Membership, Op, Snapshot
from adjourn._torch import stores


class Counted:
    def __init__(self, store, counts, rank):
        self._store, self._counts, self._rank = store, counts, rank

    def __getattr__(self, name):
        self._counts[self._rank] += 1
        return getattr(self._store, name)


def snapshot(rank, size):
    call = "barrier" if rank == 7 else "all_reduce"
    groups = {"0": Membership(f"0-{size - 1}", 1)}
    location = f"train.py:{71 if rank == 7 else 58}"
    return Snapshot(
        rank, WAITING, call=call, location=location, ops=(Op("0", 1, call),), groups=groups
    )


def generation(name, connections, act):
    """Gives the seconds until the last rank had the verdict, and the median rank's requests."""
    size, counts, heard = len(connections), collections.Counter(), []
    boards = [Board(connection, name, size) for connection in connections]
    for rank, board in enumerate(boards):
        # One connection for commands serves eight ranks, to stay within the limit on descriptors.
        board.store = Counted(PrefixStore(f"adjourn/{name}", COMMANDS[rank // 8]), counts, rank)
        board.spare_connections = [Counted(connections[rank], counts, rank)]

    def listen(rank, board):
        for slot, entry in board.follow():
            if entry.type == event.PROBE:
                board.enlist(f"answers/{slot}", [codec.encode(snapshot(rank, size))])
            elif entry.type == event.VERDICT:
                heard.append((time.monotonic(), entry.cause))
                if entry.cause:
                    board.enlist("stopped", [codec.encode(snapshot(rank, size))])
                return

    threads = [threading.Thread(target=listen, args=pair) for pair in enumerate(boards)]
    for thread in threads:
        thread.start()
    time.sleep(1)
    idle, began = sorted(counts.values())[size // 2], time.monotonic()
    act(boards)
    for thread in threads:
        thread.join()
    return (
        max(moment for moment, _ in heard) - began,
        idle,
        sorted(counts.values())[size // 2],
        heard[0][1],
    )


def close(boards):
    for rank, board in enumerate(boards):
        if board.enlist("departed", [codec.encode(Snapshot(rank, FINISHED))]) == board.size:
            board.decide(Event(event.VERDICT, rank))


def fail(boards):
    boards[1].decide(Event(event.VERDICT, 1, Cause("exception", (1,), "ValueError")))


def deadlock(boards):
    for purpose in event.FIRST_LOOK, event.SECOND_LOOK:
        proof = diagnosis.diagnose(inquest.survey(boards[0], 0, purpose))
    boards[0].decide(Event(event.VERDICT, 0, proof.cause))


def serve(listener):
    _server = stores.serve(listener)
    time.sleep(3600)


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 16384), most))
    threading.stack_size(512 << 10)
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    server = multiprocessing.get_context("fork").Process(
        target=serve, args=(listener,), daemon=True
    )
    server.start()
    address = listener.getsockname()
    print(
        "| Simulated ranks | Requests a rank: healthy, close, failure, deadlock | Failure known to all | Deadlock named to all | Lines |"
    )
    print("|---|---|---|---|---|")
    for size in 64, 512, 4096:
        COMMANDS = [stores.connect(*address) for _ in range(size // 8)]
        connections = [stores.connect(*address) for _ in range(size)]
        results = [
            generation(f"{act.__name__}{size}", connections, act) for act in (close, fail, deadlock)
        ]
        requests = ", ".join(map(str, [results[0][1], *(result[2] for result in results)]))
        lines = len(account.tell(results[2][3]).splitlines())
        print(
            f"| {size} | {requests} | {results[1][0]:.3f} s | {results[2][0]:.3f} s | {lines} |",
            flush=True,
        )
