"""What the launchers of one attempt say to each other, through a log in its store.

The store may be on a node that has frozen, so only `survey` and `close` wait, and not for long.
"""

import contextlib
import functools
import time
from collections.abc import Callable

from adjourn._control import store_log as boards
from adjourn._control.store_log import Board
from adjourn._launch.agent.workers import Rank, Ranks
from adjourn._launch.nodes.assignment import Assignment
from adjourn._model import codec, event
from adjourn._model.cause import Cause
from adjourn._model.event import Event
from adjourn._model.snapshot import Snapshot
from adjourn._os.threads import Task, Worker

_OVER = "over"


class Peers:
    def __init__(
        self, assignment: Assignment, ranks: Ranks, on_entry: Callable[[Event], None]
    ) -> None:
        self._assignment, self._ranks = assignment, ranks
        self._board = Board(assignment.store, "launchers", assignment.size)
        self._courier = Worker()
        self._done_sent = False
        self._follower = Task(functools.partial(self._follow, on_entry))

    def _follow(self, on_entry: Callable[[Event], None]) -> None:
        with contextlib.suppress(RuntimeError):
            for slot, entry in self._board.follow():
                if entry.type == _OVER and entry.number == self._assignment.node_rank:
                    return
                if entry.type == event.PROBE:
                    Task(functools.partial(self._answer, slot, entry.number != event.FIRST_LOOK))
                else:
                    on_entry(entry)

    def post(self, entry: Event) -> None:
        self._courier.add(lambda: self._board.post(entry))

    def say_done(self) -> None:
        """This node's ranks have all gone. The last node to say so declares success."""

        def say() -> None:
            if self._board.store.add("done", 1) == len(self._assignment.nodes):
                self._board.decide(Event(event.VERDICT))

        if not self._done_sent:
            self._done_sent = True
            self._courier.add(say)

    def propose(self, cause: Cause, generation: int = -1, follows: bool = False) -> None:
        """`follows`: this death is what one expects after a failure of the rank's group."""

        def decide() -> None:
            board = Board.of_generation(self._assignment.store, generation, self._assignment.size)
            earlier = board.verdict()
            first = earlier.cause if earlier and (earlier.fatal or follows) else None
            named = self._assignment.with_hosts(first or cause)
            self._board.decide(Event(event.VERDICT, -1, named, True, generation))

        if generation < 0:
            generation = max(rank.generation for rank in self._ranks)
        self._courier.add(decide)

    def announce_exit(self, rank: Rank, pid: int) -> None:
        where = (
            self._assignment.store,
            self._assignment.size,
            rank.number,
            self._assignment.own_host,
            pid,
        )
        self._courier.add(functools.partial(boards.announce_exit, *where, rank.orderly))

    def survey(self, thorough: bool) -> list[Snapshot]:
        """Where the ranks of all nodes stand, or of this one if the store does not answer."""
        if len(self._assignment.nodes) > 1:
            purpose = event.SECOND_LOOK if thorough else event.FIRST_LOOK
            unique = f"{self._assignment.node_rank}.{time.monotonic_ns()}"
            probe = Event(event.PROBE, number=purpose, text=unique)
            asking = Task(lambda: self._board.gather(self._board.post(probe) or 0, 0.6))
            with contextlib.suppress(TimeoutError, RuntimeError):
                return list(asking.result(0.8).values())
        return self._ranks.survey(thorough)

    def _answer(self, slot: int, thorough: bool) -> None:
        self._board.enlist(f"answers/{slot}", map(codec.encode, self._ranks.survey(thorough)))

    def close(self) -> None:
        self.post(Event(_OVER, number=self._assignment.node_rank))
        self._courier.finish(1.0)
        self._follower.wait(1.0)
