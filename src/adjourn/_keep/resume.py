"""Implements `state.resume()`, which follows the script's loops and leads a restart back into them.

A *turn* is one run of a loop's body. The moment before a turn's item is fetched is a place where a
restart can go on without repeating anything. This runs on the thread that trains.

`Loops` tracks the loops that are running. `ScriptFollower` joins it with the script's variables and
its passes over loaders, and makes their parts of a note. There is no follower under the adapters
for Lightning and transformers, which find their own way back into their loops.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from adjourn._keep import deferred, loaders, search, serialize
from adjourn._keep import script as scripts
from adjourn._keep.passes import Passes
from adjourn._keep.script import Script
from adjourn._keep.serialize import Note
from adjourn._keep.stateful import Generators
from adjourn._keep.variables import ScriptVariables
from adjourn._model.cause import AdjournError

# Keys in a note. Each has a space, and so cannot be the name of an object.
VARIABLES, PASSES, LOOPS = "the variables", "the loaders", "the loops"
TIME = "the time"
PLACE = "the place"  # in a commit's note, what the source says of the code around it
ENTRY = "the entry"  # in a commit's note, the note of the place from which its step began
IS_TURN = "is a turn"
BACKWARDS = "the backwards"  # in a note from backward: how many its step has had
UNFINISHED = "is unfinished"  # the rank had sent its gradients, and never reached the commit

_END: Any = object()


@dataclass
class _Level:
    """One running loop under `resume()`. The first level stands for the code outside all loops.

    Its fields are stored in notes.
    """

    site: str
    count: int = 0  # of the items that it has yielded
    number: int | None = None  # the last of those, if the iterable is a counter
    start: dict[str, bytes] = field(default_factory=dict)  # the random generators at its start
    draws: list[Any] = field(default_factory=list)  # before the first and last fetch that drew
    at_turn: dict[str, bytes] = field(default_factory=dict)  # and before the last fetch
    source: str = ""  # "loader", or "positioned" for one with a state of its own, or "other"
    finished: list[str] = field(default_factory=list)  # the training loops in this turn
    has_trained: bool = False


class LoopListener(Protocol):
    """What `Steps` implements to be told of turns, and of items that are no loader's batches."""

    def on_turn(self) -> None: ...

    def on_item(self, key: str, item: Any) -> None: ...


class Resumed:
    """The iterable that `resume()` returns. It passes on `len()`, which a progress bar asks for."""

    def __init__(self, iterable: Any, begin: Callable[[], Iterator[Any]]) -> None:
        self._iterable, self._begin = iterable, begin

    def __iter__(self) -> Iterator[Any]:
        """Returns a new generator. Only the loop holds it, so a `break` ends it at once."""
        return self._begin()

    def __len__(self) -> int:
        return len(self._iterable)


class Loops:
    """Tracks the nested loops under `resume()`, and after a restart skips each to its kept turn."""

    def __init__(
        self,
        script: Script,
        passes: Passes,
        get_random: Callable[[], dict[str, bytes]],
        set_random: Callable[[dict[str, bytes]], None],
        positions: Callable[[], bytes],
    ) -> None:
        self._script, self._passes, self._positions = script, passes, positions
        self._get_random, self._set_random = get_random, set_random
        self._levels = [_Level("")]
        self._training: set[str] = set()  # the sites of the loops that have been around a commit
        self._commits = 0
        self._innermost: _Level | None = None  # its last turn had one commit, and no loop in it
        self._is_accumulating = False  # a turn has ended without a commit
        self.listener: LoopListener | None = None
        # After a restart:
        self._kept: list[_Level] = []
        self._on_progress: Callable[[], None] = lambda: None
        self._on_arrival: Callable[[str], None] | None = None
        self._scale = 1.0

    def get(self) -> dict[str, Any]:
        """Returns the loops' part of a note."""
        return {"levels": [vars(each) for each in self._levels], "training": sorted(self._training)}

    def expect(
        self,
        kept: dict[str, Any] | None,
        on_progress: Callable[[], None],
        on_arrival: Callable[[str], None] | None,
        scale: float,
    ) -> None:
        """Begins to lead the script into the kept turns, and calls `on_progress` at each.

        `on_arrival` is given if the innermost loop was about to fetch an item. It is called there,
        with what is not exact or an empty text. A loop over a loader has `scale` times as many
        turns at this world size.
        """
        kept = kept or {"levels": [], "training": []}
        self._kept, self._training = (
            [_Level(**each) for each in kept["levels"]],
            {*kept["training"]},
        )
        self._on_progress, self._on_arrival, self._scale = on_progress, on_arrival, scale

    def end_way_back(self) -> bool:
        """Ends the way back, and returns whether the script is in all the loops that it was in."""
        kept, self._kept, self._on_arrival = self._kept, [], None
        for level, before in zip(self._levels, kept, strict=False):
            level.finished = before.finished
        return not kept or [each.site for each in kept] == [each.site for each in self._levels]

    def on_commit(self) -> None:
        """Marks all running loops as training loops."""
        self._commits, self._is_accumulating = self._commits + 1, False
        for level in self._levels[1:]:
            level.has_trained = True
            self._training.add(level.site)

    def resume(self, iterable: Iterable[Any]) -> Resumed:
        sites = self._script.sites()
        if sites and (function := scripts.numbering_around_resume(sites[0])):
            raise AdjournError(
                f"{function}() would begin anew after a restart, since it is outside resume(). "
                f"Write state.resume({function}(...))."
            )
        site = " < ".join(each.name for each in sites)
        return Resumed(iterable, lambda: self._turns(iterable, site))

    def _turns(self, iterable: Any, site: str) -> Iterator[Any]:
        """Yields the items of one loop, and reports each turn to the listener.

        On the way back, a loop that had finished yields nothing, and one that was running begins at
        its kept turn.
        """
        parent, depth = self._levels[-1], len(self._levels)
        if site in parent.finished:
            raise AdjournError(
                "this loop over state.resume() has run before, so a restart could not tell which "
                "pass to go on in. Wrap the loop around it in state.resume() too, as in "
                "`for epoch in state.resume(range(epochs))`."
            )
        path = [each.site for each in self._levels]
        is_on_path = path == [each.site for each in self._kept[:depth]]
        if is_on_path and site in self._kept[depth - 1].finished:
            parent.finished.append(site)
            return self._on_progress()
        level = _Level(site)
        self._levels.append(level)
        try:
            is_back = is_on_path and [e.site for e in self._kept[depth : depth + 1]] == [site]
            if is_back:
                iterator = self._go_back(iterable, level, depth)
            else:
                if not _is_counter(iterable):
                    level.start = self._get_random()
                iterator = iter(iterable)
            while True:
                commits = self._commits
                if self.listener and not (self._is_accumulating or is_back):
                    if site in self._training or not self._training:
                        self.listener.on_turn()
                is_back = False
                if (item := self._fetch(iterator, level, _is_counter(iterable))) is _END:
                    return
                yield item
                del self._levels[depth + 1 :]  # loops that were left, and are still referred to
                if self._on_arrival and is_on_path and self._kept[depth].site == site:
                    self._on_arrival("the script did not come back to the loop that it was in")
                if commits == self._commits and (site in self._training or not self._training):
                    self._is_accumulating |= not level.finished
                is_one_step = self._commits - commits <= 1 and not level.finished
                self._innermost, level.finished = level if is_one_step else None, []
        finally:
            if len(self._levels) > depth and self._levels[depth] is level:
                del self._levels[depth:]
            if level.has_trained:
                parent.finished.append(site)

    def _fetch(self, iterator: Iterator[Any], level: _Level, counts: bool) -> Any:
        """Returns the next item or `_END`, and records where items come from and what they draw."""
        passes = self._passes
        fetches, positioned = passes.fetches, passes.positioned_fetches
        may_draw = not counts and level.source in ("", "other")
        before = self._get_random() if may_draw or level is not self._innermost else {}
        # The first fetch may only count an epoch, so the second decides.
        positions = self._positions() if not counts and level.count < 2 else None
        if (item := next(iterator, _END)) is _END:
            return item
        if positions is not None:
            level.source = "loader" if passes.fetches > fetches else "other"
            if passes.positioned_fetches > positioned or positions != self._positions():
                level.source = "positioned"
        if may_draw and level.source == "other" and before != self._get_random():
            level.draws = [*level.draws[:1], (level.count, before)]
        level.at_turn = before
        level.count += 1
        level.number = item if counts else None
        if self.listener and passes.fetches == fetches and not counts:
            self.listener.on_item(f"{level.site} {level.count}", item)
        return item

    def _go_back(self, iterable: Any, level: _Level, depth: int) -> Iterator[Any]:
        """Returns an iterator over `iterable` whose next item is that of the kept turn."""
        kept, is_last = self._kept[depth], depth == len(self._kept) - 1
        arrive = self._on_arrival if is_last else None
        vars(level).update(vars(kept), finished=[])
        if kept.source in ("loader", "positioned") and self._scale != 1:
            level.count = int(kept.count * self._scale)
        if arrive is None and level.count > 0:  # a turn that is under way begins again
            level.count -= 1
        draws, problem = dict(kept.draws), ""
        if _is_counter(iterable):
            iterator = _from_number(iterable, kept.number, is_repeated=arrive is None)
        elif kept.source == "positioned":
            iterator = iter(iterable)
            if type(iterator) is enumerate:
                inner, first = loaders.numbered(iterator)
                iterator = enumerate(inner, first + level.count)
        else:
            self._set_random(kept.start)
            iterator = iter(iterable)
            for index in range(level.count):
                self._passes.batches_to_drop = level.count - index
                self._set_random(draws.get(index, {}))
                if next(iterator, _END) is _END:
                    problem = f"a loop had had {kept.count} items, and now has only {index}"
                    break
            self._passes.batches_to_drop = 0
        if arrive:
            arrive(problem)
            return iterator
        self._on_progress()
        self._set_random(kept.at_turn)
        return iterator


def _is_counter(iterable: object) -> bool:
    """Whether it is a `range` or an `itertools.count`, which can begin at any number."""
    return type(iterable) in (range, itertools.count)


def _from_number(iterable: Any, number: int | None, is_repeated: bool) -> Iterator[Any]:
    """Returns a counter's iterator that begins after `number`, or at it if `is_repeated`.

    It goes by the number and not by the count of items, since the script may take another start
    from its checkpoint.
    """
    if number is None:
        return iter(iterable)
    if type(iterable) is range:
        step = iterable.step
        return iter(range(number if is_repeated else number + step, iterable.stop, step))
    step = -next(iterable) + next(iterable)
    return itertools.count(number if is_repeated else number + step, step)


class ScriptFollower:
    """Follows the script's variables, loaders and loops, and makes their parts of a note."""

    def __init__(
        self,
        script: Script,
        variables: ScriptVariables,
        passes: Passes,
        devices: Iterable[Any],
        positions: Callable[[], bytes],
    ) -> None:
        """`positions` returns the state of the kept objects that a loop may draw its items from."""
        self.script, self.variables, self.passes = script, variables, passes
        self._generators = Generators(devices)
        self.loops = Loops(script, passes, self._get_random, self._set_random, positions)
        self._places: dict[tuple[int, ...], bytes] = {}

    def _get_random(self) -> dict[str, bytes]:
        return self._generators.get() | {"own": self.variables.get_generators()}

    def _set_random(self, states: dict[str, bytes]) -> None:
        self._generators.set({name: each for name, each in states.items() if name != "own"})
        if "own" in states:
            self.variables.set_generators(states["own"])

    def note(self) -> tuple[Note, bool]:
        """Returns those parts, and whether a restart could go on at a turn that begins here."""
        variables = self.variables.get()
        parts = {
            TIME: time.time(),
            VARIABLES: variables,
            PASSES: self.passes.get(),
            LOOPS: self.loops.get(),
        }
        read = deferred.bytes_or_placeholder  # for the samples of variables that are too large
        note = {name: serialize.dumps(each, read_device=read) for name, each in parts.items()}
        return note, not variables["unmade"]

    def place(self) -> bytes:
        """Returns a pickle of what the source says of the code around this commit."""
        self.variables.has_committed = True
        calls = self.script.calls()[::-1]
        sites = [each.site for each in calls]
        key = tuple(map(id, sites))
        if key not in self._places:
            innermost = next((each for each in sites if each.loops), None)
            inside = sites[: sites.index(innermost) + 1] if innermost else []
            self._places[key] = serialize.dumps(
                {
                    "statements": [each.text for each in sites],
                    "assigned_below": innermost.assigned_below if innermost else frozenset(),
                    "reads_gradients": any(each.reads_gradients_below for each in inside),
                    "loop_variables": [
                        (search.path_of(call), name)
                        for call in calls
                        for loop in call.site.loops
                        for name in loop.variables
                        if loop.is_for and not loop.is_resumed and name != "_"
                    ],
                }
            )
        return self._places[key]
