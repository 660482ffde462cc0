"""Moves the state that `keep()` has saved from nodes that are leaving to nodes that stay.

A sharded state's newest part is on its own node alone, so a drain would otherwise cost the steps
since the last snapshot. Each leaving launcher sends to the next node that stays, which has the
second copies of its shards already, and so the room for them. The next attempt finds them there.

This runs in all launchers after the meeting, when no rank is left, inside `Round.run`.
"""

import contextlib
import functools
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from adjourn._control.messages import TrainingName
from adjourn._control.variables import INTERFACE_VARIABLE
from adjourn._keep import catalog, mirror
from adjourn._keep.catalog import Refused
from adjourn._keep.slots import Memory
from adjourn._launch.nodes.assignment import Address
from adjourn._launch.nodes.rendezvous import ElasticRendezvous
from adjourn._launch.nodes.round import Round
from adjourn._model import codec
from adjourn._model.cause import UsageError
from adjourn._os import console, network, threads
from adjourn._os.errors import reason_of

Memories = Mapping[TrainingName, Memory]


@dataclass(frozen=True)
class _Inbox:
    """Where a node that stays takes one training's state."""

    training: TrainingName
    address: Address
    newest_weights: str = ""  # the header of its own copy of a replicated state, in hex


@dataclass(frozen=True)
class _Inboxes:
    """All of one node's inboxes."""

    each: tuple[_Inbox, ...]


def hand_over(
    current: Round, rendezvous: ElasticRendezvous, memories: Memories, leaving: Collection[int]
) -> None:
    """Sends or takes this node's part, and waits until all leaving nodes have sent theirs."""
    own, count, store = current.first.node_rank, len(current.first.nodes), current.store
    heirs = {
        node: next(n % count for n in range(node, node + count) if n % count not in leaving)
        for node in leaving
    }
    with contextlib.ExitStack() as servers:
        if own in heirs.values():
            inboxes = tuple(_open_inboxes(current, rendezvous, memories, servers))
            store.set({f"inboxes/{own}": codec.encode(_Inboxes(inboxes))})
        if own in leaving:
            current.wait_for(functools.partial(store.get, key := f"inboxes/{heirs[own]}"))
            found = codec.decode(_Inboxes, store.get(key) or b"")
            for inbox in found.each if found else ():
                if inbox.training in memories:
                    _send(current, rendezvous, memories[inbox.training], inbox)
            store.set({f"handed over/{own}": "yes"})
        for node in leaving:
            current.wait_for(functools.partial(store.get, f"handed over/{node}"))


def _warn(reason: str, key: str = "") -> None:
    console.say(f"warning: keep(): a leaving node's last steps may be repeated: {reason}")


def _open_inboxes(
    current: Round, rendezvous: ElasticRendezvous, memories: Memories, servers: contextlib.ExitStack
) -> Iterator[_Inbox]:
    for training, memory in memories.items():
        try:
            host = network.address_of(os.environ.get(INTERFACE_VARIABLE, ""))
            listener, address = rendezvous.open_port(host)
            seal = current.first.seal.derive(f"inbox {address}")
            servers.callback(mirror.Server(memory, listener, seal, _warn).drain)
        except (UsageError, OSError, threads.ThreadStartError) as error:
            return _warn(str(error))
        weights = [each for each in memory.entries() if each.kind == catalog.WEIGHTS]
        newest = max(weights, key=lambda each: each.label, default=None)
        yield _Inbox(training, address, newest.pack().hex() if newest else "")


def _send(current: Round, rendezvous: ElasticRendezvous, memory: Memory, inbox: _Inbox) -> None:
    ranks = current.first.ranks_of(current.first.node_rank)
    theirs = catalog.unpack(bytes.fromhex(inbox.newest_weights))
    entries = catalog.to_hand_over(memory.entries(), theirs, ranks)
    seal = current.first.seal.derive(f"inbox {inbox.address}")
    try:
        where = rendezvous.locate(inbox.address)
        with mirror.Client(where, seal, lambda: bool(current.heartbeat.lost)) as client:
            for entry in entries:
                is_note = entry.kind in catalog.NOTES
                # A rank rewrites a note under the same label, so its own node has the last word.
                if not (is_note and entry.rank in ranks) and client.has(entry):
                    continue
                if is_note:
                    client.put_note(entry, memory.read(entry))
                elif slot := memory.find(entry):
                    client.put_shard(slot)
            for entry in entries[-1:]:
                client.has(entry)  # its answer shows that all notes have been stored
    except (OSError, Refused) as error:
        _warn(reason_of(error))
