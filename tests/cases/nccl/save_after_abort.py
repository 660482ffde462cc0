"""Rank 0 saves a tensor whose all_reduce can never complete, since rank 1 has raised.

It saves a copy on the host, with `direct` the CUDA tensor itself, and with `text` its value.
Right: no file with the unreduced value 1.0 is written, and no timeout is waited out.
A hook runs on every way out, so it may first have to ask whether the attempt has failed.
"""

import sys
import threading
import time

import gpus  # noqa: F401
import torch
import torch.distributed as dist

import adjourn


def save():
    torch.save(x if way == "direct" else x.cpu(), "checkpoint.pt")
    print("SAVED", torch.load("checkpoint.pt", map_location="cpu").item())


way = sys.argv[1]
with adjourn.process_group() as group:
    dist.barrier()
    x = torch.ones(1, device=group.device)
    if group.rank == 1:
        time.sleep(1)
        raise ValueError("bad batch")
    dist.all_reduce(x)
    if way in ("plain", "direct"):
        save()
    elif way == "text":  # nothing on the line shows that it reads from the GPU
        with open("checkpoint.txt", "w") as file:
            file.write("%f" % x)  # noqa: UP031
            print("SAVED")
    elif way == "uninterrupted":
        with group.uninterrupted():
            save()
    elif way == "thread":  # as asynchronous checkpoints do
        threading.Thread(target=save).start()
    elif way == "hook":
        group.on_close(save)
    elif way == "careful-hook":
        group.on_close(lambda: print("not saving") if group.failed else save())
    elif way == "handler":  # as after an out-of-memory error that the script gets over
        try:
            raise MemoryError
        except MemoryError:
            save()
    time.sleep(60)
