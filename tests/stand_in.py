"""A backend written in Python, which logs its teardown and can hang in it with the GIL held."""

import ctypes
import os
import time

import torch.distributed as dist


def log(*words):
    os.write(1, f"[{os.environ.get('RANK', 0)}] {' '.join(map(str, words))}\n".encode())


def hang(how):
    if how == "holding the GIL":
        ctypes.PyDLL(None).sleep(600)
    if how:
        time.sleep(600)


def register(shutdown_hangs=None, abort_hangs=None):
    made = []

    class StandIn(dist.ProcessGroup):
        def __init__(self, store, rank, size, timeout):
            super().__init__(rank, size)
            self.number = len(made)
            made.append(self)

        def getBackendName(self):
            return "stand_in"

        def shutdown(self):
            log("shutdown", self.number)
            hang(shutdown_hangs)

        def abort(self):
            log("abort", self.number)
            hang(abort_hangs)

    dist.Backend.register_backend("stand_in", StandIn, devices=["cpu"])
