"""The launcher's own TORCHELASTIC_ERROR_FILE, in which schedulers such as TorchX find the cause."""

import json
import os
import time

from adjourn._model.cause import Cause
from adjourn._model.timeouts import OUTPUT_SECONDS
from adjourn._os import console, files, threads


def write(cause: Cause) -> None:
    if not (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return
    record = {
        "message": cause.message if cause.kind == "exception" else cause.headline,
        "extraInfo": {"py_callstack": cause.detail, "timestamp": str(int(time.time()))},
        "errorCode": cause.status if cause.kind != "signal" else 128 - cause.status,
    }
    try:
        text = json.dumps({"message": record})
        threads.bounded(lambda: files.write_output(path, text), OUTPUT_SECONDS)
    except OSError as error:
        reason = error.strerror or error
        console.say(f"warning: cannot write TORCHELASTIC_ERROR_FILE, {path}: {reason}")
