"""Every duration that another one depends on, in seconds."""

import math
from dataclasses import dataclass
from datetime import timedelta

STUCK_SECONDS = 0.75  # a rank that has waited this long probes for a deadlock
NOTICE_SECONDS = 60.0  # and after this long, it tells the user
UNWAKEABLE_SECONDS = 1.0  # a rank that an abort has not woken by then is ended
FINAL_CLEANUP_SECONDS = 1.0  # for the hooks and files of a rank that has missed its deadline
CLEAN_UP_SECONDS = 30.0  # for a rank's own `finally` blocks and hooks, as under torchrun
OUTPUT_SECONDS = 5.0  # for each file that the launcher writes as it ends
FOLDER_STALL_SECONDS = 30.0  # in which a read or write of `folder=` makes no progress
LONGEST_SAVE_SECONDS = 600.0  # and up to this while they write a file
STORE_AFTER_FAILURE_SECONDS = 2.0  # then a failing rank goes on without the store
KEEP_ALIVE_SECONDS = 10.0  # far below the time after which firewalls drop an idle connection


@dataclass(frozen=True)
class Timeouts:
    """What the user has chosen, and what follows from it."""

    close: float = 10.0  # from the outcome until a rank ends its own process
    hang: float | None = None
    node: float = 0.0  # of silence until a node is lost; 0 on a single node
    is_user_set: bool = False  # the user has chosen `close`, so no clean-up extends it

    @property
    def before_forced_raise(self) -> float:
        """A rank that is in an import gets half of its time to leave it."""
        return self.close / 2

    @property
    def for_handler(self) -> float:
        """For a rank that is in an `except` or `finally` block for an exception of its own."""
        return self.before_forced_raise if self.is_user_set else CLEAN_UP_SECONDS

    @property
    def for_device(self) -> float:
        """After a failure: for its queued work to finish, and again for an abort to get through."""
        return self.close * 0.3

    @property
    def kill(self) -> float:
        """Until the launcher's SIGKILL. The rank's own deadline says more, so it comes first."""
        return self.close + FINAL_CLEANUP_SECONDS + 0.5

    @property
    def store(self) -> float:
        """For a request. A pause of the store's node is for the launchers' heartbeat to judge."""
        return self.close + self.node

    @property
    def store_while_running(self) -> float:
        """Training needs no store, so its silence fails a job only under a hang timeout."""
        return (self.hang or math.inf) + self.store

    @property
    def heartbeat(self) -> float:
        return min(self.node / 10, 1.0)


def is_short(timeout: object) -> bool:
    """Whether a program has chosen this timeout, since it is below all of torch's defaults."""
    return isinstance(timeout, timedelta) and timeout < timedelta(minutes=10)


def before_reconnecting(request_timeout: float) -> float:
    """How long a request goes unanswered before it is sent again, on a new connection."""
    third = request_timeout / 3
    return min(max(third, 1.0), 5.0, request_timeout)
