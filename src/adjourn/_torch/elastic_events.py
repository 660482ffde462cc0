"""`--event-log-handler`: our events, as torch elastic records its own. Imports torch late."""

import json
import socket
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from adjourn._model import events

_STATES = {events.ATTEMPT: "START", events.FAILURE: "FAILED", events.INTERRUPT: "TERMINATED"}


def has_handler(name: str) -> bool:
    from torch.distributed.elastic.events.handlers import get_logging_handler

    try:
        get_logging_handler(name)
    except KeyError:
        return False
    return True


def record(handler: str, event: Mapping[str, Any], role: str) -> None:
    """Under torchrun's name where it has such an event."""
    from torch.distributed.elastic import events as elastic

    if not has_handler(handler):  # which is why the job ends
        return
    state, cause = _STATES.get(event["event"]), event.get("cause", {})
    if event["event"] == events.END:
        state = "FAILED" if event["exit_code"] else "SUCCEEDED"
    rank = next(iter(cause.get("ranks", ())), None)
    metadata = {
        "run_id": event["run_id"],
        "global_rank": rank,
        "role": role,
        "hostname": socket.gethostname(),
        "state": state,
        "raw_error": event["text"] if state == "FAILED" else None,
        "metadata": json.dumps(event),
    }
    name = f"torchelastic.worker.status.{state}" if state else f"adjourn.{event['event']}"
    source = elastic.EventSource.AGENT if rank is None else elastic.EventSource.WORKER
    milliseconds = round(datetime.fromisoformat(event["time"]).timestamp() * 1000)
    elastic.record(elastic.Event(name, source, milliseconds, metadata), handler)
