"""A client that knows a job's store and all of adjourn's code, but not the job's secret.

    python mock_stranger.py PORT [RENDEZVOUS_ID]

It reads all that it can, and tries to end the job. It prints what it has read, and then `TRIED`.
"""

import base64
import contextlib
import json
import os
import pickle
import sys
import time

from adjourn._control.store_client import StoreClient, StoreLog
from adjourn._model.cause import Cause
from adjourn._model.log_entries import LauncherSignal, Outcome
from adjourn._torch import stores


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def read_all(store):
    found = {key: store.get(key) for key in store.list_keys()}
    for key, value in found.items():
        print(key, value)
        for line in value.split():
            with contextlib.suppress(ValueError):  # it is no base64
                print(base64.b64decode(line))
    return found


def forge(store, found):
    """Writes records of its own, and then moves the job's own to other keys."""
    client, cause = StoreClient.over(store.clone(), 60), Cause("exit", (0,), "made up")
    for name in "launchers", "0", "1":
        StoreLog(client, name, 2).decide(Outcome(cause, fatal=True))
        StoreLog(client, name, 2).post(LauncherSignal(15))
    client.close(1)
    sealed = [key for key in found if "adjourn/" in key and not found[key].isdigit()]
    sealed = [key for key in sealed if "/group" not in key]  # those are torch's own
    for key, other in zip(sealed, [*sealed[1:], *sealed[:1]], strict=True):
        store.set(key, found[other])


def meddle(store, key):
    """Asks elastic for a place, closes the rendezvous, and at last leaves a pickle there."""
    state = json.loads(base64.b64decode(store.get(key)))
    state["nodes"].append({"addr": "x", "pid": 1, "local_id": 0, "beat": "1", "is_waiting": True})
    for value in json.dumps(state | {"closed": True}).encode(), pickle.dumps(Trap()):
        store.set(key, written := base64.b64encode(value))
        while store.get(key) == written:  # until a node has read it, and sent its next heartbeat
            time.sleep(0.02)


store = stores.connect("127.0.0.1", int(sys.argv[1]))
found = read_all(store)
if sys.argv[2:]:
    print(StoreClient.over(store.clone(), 60).get(f"job/{sys.argv[2]}/terms"))
    meddle(store, f"torch.rendezvous.{sys.argv[2]}")
else:
    forge(store, found)
print("TRIED", flush=True)
os._exit(0)
