"""A rank of kept_script.py raises the storm's exception with this, when it gets SIGUSR2.

The flags must stay out of the script's own variables. There `keep()` would restore a fault that was
due at a commit, and every later attempt would raise it again.
"""

import signal
import sys


class Fault:
    """Raises at any instruction inside `with`, and after the step if something swallows that."""

    def __init__(self):
        self.is_armed = self.is_due = self.has_committed = False

    def listen(self):
        for number in signal.SIGUSR2, signal.SIGALRM:
            signal.signal(number, self._go_off)

    def _go_off(self, *_):
        can_raise = self.is_armed and sys.exc_info()[1] is None
        self.is_due = True
        signal.setitimer(signal.ITIMER_REAL, 0 if can_raise else 0.002)
        if can_raise:
            # A TimeoutError is an OSError, which `keep()` must not take for one of its own.
            raise (RuntimeError if self.has_committed else TimeoutError)("a seeded fault")

    def on_commit(self):
        """Raise a swallowed fault now. Once it sees new steps, the storm expects no more."""
        self.has_committed = True
        if self.is_due:
            self._go_off()

    def __enter__(self):
        self.is_armed, self.has_committed = True, False

    def __exit__(self, *_):
        self.is_armed = self.is_due = False
        signal.setitimer(signal.ITIMER_REAL, 0)


fault = Fault()
