"""The durations that depend on each other, in seconds.

The launcher and the ranks both take them from here, so that their deadlines pass in the right
order.
"""

import math
from dataclasses import dataclass
from datetime import timedelta

STUCK_SECONDS = 0.75  # a rank that has waited this long probes for a deadlock
NOTICE_SECONDS = 60.0  # and after this long, it tells the user
UNWAKEABLE_SECONDS = 1.0  # a rank that an abort has not woken by then is ended
FINAL_CLEANUP_SECONDS = 1.0  # for the hooks and files of a rank that has missed its deadline
CLEAN_UP_SECONDS = 30.0  # for a rank's own `finally` blocks and hooks, as under torchrun
OUTPUT_SECONDS = 5.0  # for each file that the launcher writes as it ends
FOLDER_STALL_SECONDS = 30.0  # the longest that a read or write of `folder=` may make no progress
LONGEST_SAVE_SECONDS = 600.0  # the longest that a rank's clean-up is extended for writing a file
STORE_AFTER_FAILURE_SECONDS = 2.0  # then a failing rank goes on without the store
KEEP_ALIVE_SECONDS = 10.0  # far below the time after which firewalls drop an idle connection


@dataclass(frozen=True)
class Timeouts:
    """The timeouts that the user has chosen, and those that are derived from them."""

    close: float = 10.0  # from the outcome until a rank ends its own process
    hang: float | None = None
    node: float = 0.0  # of silence until a node is lost; 0 on a single node
    is_user_set: bool = False  # the user has chosen `close`, so no clean-up extends it

    @property
    def before_forced_raise(self) -> float:
        """How long an exception is held back from a rank that is inside an import."""
        return self.close / 2

    @property
    def for_handler(self) -> float:
        """How long an exception is held back from a rank that is handling one of its own."""
        return self.before_forced_raise if self.is_user_set else CLEAN_UP_SECONDS

    @property
    def for_device(self) -> float:
        """After a failure, the wait for the device's queued work, and again for an abort."""
        return self.close * 0.3

    @property
    def kill(self) -> float:
        """The time until the launcher's SIGKILL.

        It is longer than the rank's own deadline, because a rank that ends itself can say where it
        was.
        """
        return self.close + FINAL_CLEANUP_SECONDS + 0.5

    @property
    def store(self) -> float:
        """The timeout of a request to the store.

        It includes the node timeout, since a silent node is for the launchers' heartbeat to judge.
        """
        return self.close + self.node

    @property
    def store_while_running(self) -> float:
        """The timeout of a request to the store while training runs.

        Training needs no store, so its silence fails a job only if there is a hang timeout.
        """
        return (self.hang or math.inf) + self.store

    @property
    def heartbeat(self) -> float:
        """The interval between a launcher's heartbeats."""
        return min(self.node / 10, 1.0)


def is_short(timeout: object) -> bool:
    """Returns whether this timeout is below all of torch's defaults, so the program chose it."""
    return isinstance(timeout, timedelta) and timeout < timedelta(minutes=10)


def before_reconnecting(request_timeout: float) -> float:
    """Returns how long a request may go unanswered before it is sent again on a new connection."""
    third = request_timeout / 3
    return min(max(third, 1.0), 5.0, request_timeout)
