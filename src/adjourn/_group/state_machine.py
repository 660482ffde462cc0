"""The one writer of a guard's state. Threads and signal handlers read the state and send events.

The state is a frozen record that is replaced whole, so reading it needs no lock. The transitions
are in `_model/guard_state.py`.
"""

import collections
from collections.abc import Callable

from adjourn._model import guard_state
from adjourn._model.guard_state import Action, GuardEvent, GuardState
from adjourn._os import debug, sync


class StateMachine:
    """Applies events to a guard's state one at a time, and has `perform` carry out the actions."""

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
        """Applies the event, and carries out its actions on this thread.

        The actions run outside the lock. Some block until another thread sends an event.
        """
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

    def _step(self, *events: GuardEvent) -> list[Action]:
        """Applies the events and any that are queued, and returns their actions.

        A signal handler can interrupt this and call it again, which the reentrant lock allows. Its
        event is then queued for the outer call, which would otherwise overwrite the new state.
        """
        if self._is_stepping:
            self._events.extend(events)
            return []
        actions: list[Action] = []
        try:
            self._is_stepping = True
            self._events.extend(events)  # only now, or a handler could take them for its own
            while self._events:
                event = self._events.popleft()
                self._state, more = guard_state.step(self._state, event)
                actions += more
                debug.log("%.500r -> %s %s", event, self._state.phase.name, more)
        finally:
            self._is_stepping = False
        # A handler may have queued an event just after the loop.
        return actions + self._step() if self._events else actions

    def reset_lock(self) -> None:
        """Replaces the lock in a forked child, where a thread that held it no longer exists."""
        self._lock, self._is_stepping = sync.RLock(), False
