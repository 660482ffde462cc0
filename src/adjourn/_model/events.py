"""The format of the event log, which the launcher writes and `adjourn report` reads.

Each line is one JSON object. The names of its events are here, and docs/events.md lists their
fields.
"""

from datetime import datetime

FORMAT = 1
SIGNATURE = rb'(?m)^\{"time": "[^"]+", "event": "\w+", "text": '  # how every line begins
FILE_NAME = "events.jsonl"  # under --log-dir

START = "start"
ATTEMPT = "attempt"
FIRST_STEP = "first_step"
PROGRESS = "progress"
HANG = "hang"
FAILURE = "failure"
INTERRUPT = "interrupt"
RESTART = "restart"
GIVE_UP = "give_up"
RESTORE = "restore"
SECOND_COPY = "second_copy"
STRAGGLER = "straggler"
NODE_JOINED = "node_joined"
NODE_LEFT = "node_left"
NODE_UNFIT = "node_unfit"
SPARE = "spare"
NOTICE = "notice"
END = "end"


def iso_time(at: float) -> str:
    """Formats a Unix time as ISO 8601 in local time, with the offset from UTC."""
    return datetime.fromtimestamp(at).astimezone().isoformat(timespec="milliseconds")
