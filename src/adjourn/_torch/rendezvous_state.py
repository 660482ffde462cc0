"""Replaces the format in which elastic's dynamic rendezvous shares its state between launchers.

Elastic pickles that state into the store, so whoever can write there can run code on every node. It
also compares the times that other machines have written with its own clock, and drops a node whose
clock is 15 s behind. `StateFormat` takes the place of the module `pickle` in elastic, and mends
both. It writes JSON, in which a heartbeat or a deadline is a random word. It dates each word by
this machine's clock, from the moment at which it first reads it.

Elastic's threads call it, in the launcher.
"""

import os
import pickle
import time
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any

from adjourn._model import codec
from adjourn._os import clock

_MAX_BYTES = 1 << 23


@dataclass(frozen=True)
class _Listed:
    """One node in the state. The first three fields are elastic's name for it."""

    addr: str
    pid: int
    local_id: int
    beat: str
    rank: int | None = None  # of a participant
    is_waiting: bool = False
    is_redundant: bool = False


@dataclass(frozen=True)
class _SharedState:
    """Elastic's state as it is in the store."""

    round: int
    nodes: tuple[_Listed, ...]
    complete: bool = False
    closed: bool = False
    deadline: str = ""


def now() -> datetime:
    return datetime.fromtimestamp(time.time(), timezone.utc)


def _new_word() -> str:
    return os.urandom(6).hex()


class StateFormat:
    """Has the two functions of `pickle` that elastic calls, for one handler."""

    PickleError = pickle.PickleError

    def __init__(self, module: Any, handler: Any) -> None:
        self._module, self._own, self._settings = module, handler._this_node, handler.settings
        self._last = _SharedState(0, ())  # that could be read
        self._beats: dict[Any, tuple[str, float]] = {}  # each node's last, and when we first saw it
        self._deadline: tuple[str, datetime | None] = "", None
        self._foreign: tuple[bytes, float] | None = None  # as a beat is
        self.may_close = True  # if False, the job has a way to end that cannot be forged

    @property
    def expiry_seconds(self) -> float:
        """How long after its last heartbeat elastic drops a node."""
        interval: float = self._settings.keep_alive_interval.total_seconds()
        return interval * self._settings.keep_alive_max_attempt

    @property
    def is_foreign(self) -> bool:
        """Whether the last state was in another format, such as torchrun's, and is not yet old."""
        foreign = self._foreign
        return foreign is not None and clock.now() < foreign[1] + self.expiry_seconds

    def loads(self, data: bytes) -> Any:
        """Returns elastic's state. If `data` is not ours, the last one stands."""
        moment, foreign = clock.now(), self._foreign
        if shared := codec.decode(_SharedState, data, _MAX_BYTES):
            self._last, self._foreign = shared, None
        else:
            shared = self._last
            self._foreign = foreign if foreign and foreign[0] == data else (data, moment)
        state, beats, present = self._module._RendezvousState(), {}, now()
        state.round, state.complete = shared.round, shared.complete
        state.closed = shared.closed and self.may_close
        for each in shared.nodes:
            node = self._module._NodeDesc(each.addr, each.pid, each.local_id)
            known = self._beats.get(node)
            beats[node] = known if known and known[0] == each.beat else (each.beat, moment)
            state.last_heartbeats[node] = present - timedelta(seconds=moment - beats[node][1])
            if each.rank is not None:
                state.participants[node] = each.rank
            if each.is_waiting:
                state.wait_list.add(node)
            if each.is_redundant:
                state.redundancy_list.add(node)
        if shared.deadline and shared.deadline != self._deadline[0]:
            self._deadline = shared.deadline, present + self._settings.timeout.last_call
        state.deadline = self._deadline[1] if shared.deadline else None
        self._beats = beats
        return state

    def dumps(self, state: Any) -> bytes:
        """Returns the state for the store. Any write counts as a heartbeat of this node."""
        beats, (word, deadline) = self._beats, self._deadline
        nodes = tuple(
            _Listed(
                node.addr,
                node.pid,
                node.local_id,
                beats[node][0] if node in beats and node != self._own else _new_word(),
                state.participants.get(node),
                node in state.wait_list,
                node in state.redundancy_list,
            )
            for node in state.last_heartbeats
        )
        if state.deadline != deadline or not deadline:
            word = _new_word() if state.deadline else ""
        shared = _SharedState(state.round, nodes, state.complete, state.closed, word)
        return codec.encode(shared).encode()
