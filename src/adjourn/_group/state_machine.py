"""The one writer of a guard's state. Threads and signal handlers read the state and send events."""

import collections
from collections.abc import Callable

from adjourn._model import guard_state
from adjourn._model.guard_state import Action, GuardEvent, GuardState
from adjourn._os import debug, sync


class StateMachine:
    def __init__(self, state: GuardState, perform: Callable[[Action], None]) -> None:
        self._state = state
        self._perform = perform
        self._lock = sync.RLock()
        self._events: collections.deque[GuardEvent] = collections.deque()
        self._is_stepping = False
        # Set once the outcome is known and its actions have been carried out.
        self.decided = sync.Flag()

    @property
    def state(self) -> GuardState:
        return self._state

    def dispatch(self, event: GuardEvent) -> None:
        """Apply the event, and carry out its actions on this thread."""
        with self._lock:
            before = self._state
            actions = self._step(event)
            after = self._state
        try:
            for action in actions:
                self._perform(action)
        finally:
            if after.outcome is not before.outcome:
                self.decided.set()

    def _step(self, event: GuardEvent) -> list[Action]:
        """A signal handler can call this in the middle of itself. Its event then waits its turn."""
        self._events.append(event)
        if self._is_stepping:
            return []
        actions: list[Action] = []
        try:
            self._is_stepping = True
            while self._events:
                event = self._events.popleft()
                self._state, more = guard_state.step(self._state, event)
                actions += more
                debug.log("%.500r -> %s %s", event, self._state.phase.name, more)
        finally:
            self._is_stepping = False
        return actions

    def reset_lock(self) -> None:
        """In a forked child, where the thread that may have held it does not exist."""
        self._lock, self._is_stepping = sync.RLock(), False
