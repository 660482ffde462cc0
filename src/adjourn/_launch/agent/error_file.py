"""The launcher's own TORCHELASTIC_ERROR_FILE, in which schedulers such as TorchX find the cause."""

import json
import os
import time

from adjourn._model.cause import Cause
from adjourn._os import console, files


def write(cause: Cause) -> None:
    if not (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return
    record = {
        "message": cause.message if cause.kind == "exception" else cause.headline,
        "extraInfo": {"py_callstack": cause.detail, "timestamp": str(int(time.time()))},
        "errorCode": cause.status if cause.kind != "signal" else 128 - cause.status,
    }
    try:
        files.write_output(path, json.dumps({"message": record}))
    except OSError as error:
        console.say(f"warning: cannot write TORCHELASTIC_ERROR_FILE, {path}: {error.strerror}")
