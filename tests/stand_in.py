"""A backend that misbehaves as NCCL can. It tests our order and deadlines, and nothing of NCCL."""

import ctypes
import os
import threading
import time

import torch.distributed as dist


def log(*words):
    os.write(1, f"[{os.environ.get('RANK', 0)}] {' '.join(map(str, words))}\n".encode())


def hang(how):
    if how == "holding the GIL":
        ctypes.PyDLL(None).sleep(600)
    if how:
        time.sleep(600)


class Garbage(dist.Work):
    def __init__(self, group, tensor):
        super().__init__()
        self.group, self.tensor = group, tensor

    def wait(self, timeout=None):
        # Native, as a stream synchronize is: no Python handler runs before it returns.
        ctypes.CDLL(None).pthread_mutex_lock(self.group.running)
        self.tensor.fill_(float("nan"))
        return True


def register(shutdown_hangs=None, abort_hangs=None, init_fails=lambda: False):
    made = []

    class StandIn(dist.ProcessGroup):
        def __init__(self, store, rank, size, timeout):
            if init_fails():
                raise RuntimeError("no communicator")
            super().__init__(rank, size)
            self.number = len(made)
            made.append(self)
            self.running = ctypes.create_string_buffer(64)
            ctypes.CDLL(None).pthread_mutex_lock(self.running)
            self.aborted = threading.Event()

        def getBackendName(self):
            return "stand_in"

        def allreduce(self, tensors, options=None):
            return Garbage(self, tensors[0])

        def barrier(self, opts=None):
            log("barrier")

        def shutdown(self):
            log("shutdown", self.number)
            hang(shutdown_hangs)

        def abort(self):
            log("abort", self.number)
            hang(abort_hangs)
            ctypes.CDLL(None).pthread_mutex_unlock(self.running)

    dist.Backend.register_backend("stand_in", StandIn, devices=["cpu"])
