"""Shows on standard error how far a drill has got."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from adjourn._drill import history
from adjourn._os import console
from adjourn._probe.records import Fault, Record

_QUIET_SECONDS = 30.0


class Progress:
    """A terminal gets one line that changes. A log gets a line for each run and each fault."""

    def __init__(self, is_terminal: bool) -> None:
        self._is_terminal = is_terminal

    @contextlib.contextmanager
    def of(
        self, name: str, steps: int, faults: Sequence[Fault]
    ) -> Iterator[Callable[[list[Record]], None]]:
        began, last_said, said_at = time.monotonic(), "", 0.0

        def show(found: list[Record]) -> None:
            nonlocal last_said, said_at
            stretches, now = history.by_fault(found), time.monotonic()
            news, done = name, stretches[-1].steps
            if made := len(stretches) - 1:
                news = f"fault {made} of {len(faults)}, {faults[made - 1].kind}"
            text = f"drill: {news}: {f'step {done} of {steps}' if done else 'starting'}"
            if self._is_terminal:
                print(f"\r{text} ({now - began:.0f} s)\x1b[K", end="", file=sys.stderr, flush=True)
            elif news != last_said or now > said_at + _QUIET_SECONDS:
                console.say(text)
                last_said, said_at = news, now

        try:
            yield show
        finally:
            if self._is_terminal:
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
