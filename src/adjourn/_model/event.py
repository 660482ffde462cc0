"""The entries of a log that all ranks of a group, or all launchers of a job, read in one order."""

from dataclasses import dataclass

from adjourn._model.cause import Cause

VERDICT = "verdict"  # `cause`, or None for success
FAILURE = "failure"  # for launchers: a group failed, and its processes may go on
PROBE = "probe"  # everyone is asked for a snapshot; `number` is one of the purposes below
NUDGE = "nudge"  # a rank has left, so those who wait should look again
NOTICE = "notice"  # `text` is for the user
STOP = "stop"  # signal `number` reached a rank that polls should_stop()
STOP_AT = "stop_at"  # should_stop() is true from call `number` on
SIGNAL = "signal"  # signal `number` reached a launcher

FIRST_LOOK, SECOND_LOOK, LONG_WAIT = range(3)


@dataclass(frozen=True)
class Event:
    type: str
    sender: int = -1  # a rank, or -1 for a launcher
    cause: Cause | None = None
    fatal: bool = False  # the processes end, and not just their group
    generation: int = -1  # of the group that it is about, when it is passed to the launchers
    number: int = 0
    text: str = ""
