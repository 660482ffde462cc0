"""The event log's format: one JSON object for each line. docs/events.md lists the fields."""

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
    """Local time, with its offset from UTC."""
    return datetime.fromtimestamp(at).astimezone().isoformat(timespec="milliseconds")
