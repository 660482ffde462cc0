"""What a job and its spare nodes know of each other. It is kept in the rendezvous' store.

That may be etcd, where torch offers no compare-and-set and no append, and keeps old jobs' keys.
"""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from adjourn._control.store_client import StoreClient
from adjourn._launch.nodes import liveness, responder
from adjourn._launch.nodes.assignment import Node, Roster
from adjourn._launch.nodes.liveness import ASK_SECONDS
from adjourn._launch.nodes.rendezvous import ElasticRendezvous
from adjourn._model import codec
from adjourn._model.cause import Cause
from adjourn._torch.preload import CompilerSetting

Enough = Callable[[Sequence[Node]], bool]

_NODES_ASKED = 8


def _running(nodes: Sequence[Node], answers: dict[str, bytes]) -> list[Node]:
    return [node for node in nodes if answers[node.id] == responder.RUNNING]


@dataclass(frozen=True)
class JobStatus:
    roster: Roster
    is_swap: bool = False  # a spare that finds itself in the roster has been called
    excluded_for: int = 0  # as in `Suspicion`
    has_ended: bool = False
    cause: Cause | None = None  # of that end


class SpareList:
    def __init__(self, rendezvous: ElasticRendezvous, store: StoreClient) -> None:
        self._rendezvous, self._store = rendezvous, store
        self._own_key = ""
        self._news: tuple[bytes | None, JobStatus | None] = None, None

    def add(self, me: Node) -> None:
        self._own_key = f"spares/{self._store.take_number('spares')}"
        self._store.set({self._own_key: codec.encode(me)})

    def withdraw(self) -> None:
        if key := self._own_key:
            self._own_key = ""
            self._store.set({key: "withdrawn"})

    def listed(self) -> list[Node]:
        """Some of these may have died."""
        keys = (f"spares/{n + 1}" for n in range(min(self._store.count("spares"), 1 << 16)))
        found = (codec.decode(Node, self._store.get(key) or b"") for key in keys)
        return [node for node in found if node]

    def ask(self, nodes: Sequence[Node], are_enough: Enough = lambda _: False) -> dict[str, bytes]:
        """What their responders say, by id. It stops waiting once those that run `are_enough`."""

        def ask_one(node: Node) -> bytes:
            return responder.ask(*self._rendezvous.locate(node.responder), ASK_SECONDS)

        asks = {node.id: functools.partial(ask_one, node) for node in nodes}
        return liveness.ask_all(
            asks, 2 * ASK_SECONDS, lambda answers: are_enough(_running(nodes, answers))
        )

    def alive(self, are_enough: Enough = lambda _: False) -> list[Node]:
        listed = self.listed()
        return _running(listed, self.ask(listed, are_enough))

    def job_runs(self) -> bool:
        """Elastic cannot tell, since it drops a node that has been paused for 15 s."""
        news = self.news()
        nodes = news.roster.nodes[:_NODES_ASKED] if news and not news.has_ended else ()
        return not {responder.RUNNING, responder.STOPPED}.isdisjoint(self.ask(nodes, bool).values())

    def publish(self, news: JobStatus) -> None:
        self._store.set({"news": codec.encode(news), "edition": os.urandom(8).hex()})

    def news(self) -> JobStatus | None:
        """The record is read only when its small `edition` key has changed."""
        if (edition := self._store.get("edition")) != self._news[0]:
            self._news = edition, codec.decode(JobStatus, self._store.get("news") or b"")
        return self._news[1]

    def share_compiler(self, setting: CompilerSetting) -> None:
        self._store.set({"compiler": codec.encode(setting)})

    def compiler(self) -> CompilerSetting | None:
        return codec.decode(CompilerSetting, self._store.get("compiler") or b"")
