"""No adjourn. Another thread aborts the world and a subgroup while the device waits in the world.

The legacy backend needs a thread for each group. Nccl2 needs one NCCL group call: its groups share
a lock with their splits, so with threads the idle group may take it first and wait for good.
Right: "released".
"""

import ctypes
import os
import sys
import threading
import time

import torch
import torch.distributed as dist

child = os.fork()
rank = int(child == 0)
os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
torch.cuda.set_device(rank)
dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=rank, world_size=2, device_id=rank)
x, sub = torch.ones(1, device="cuda"), dist.new_group()
dist.all_reduce(x, group=sub)
dist.all_reduce(x)
if rank == 1:
    time.sleep(3)
    os._exit(0)
dist.all_reduce(x)
aborts = [sub.abort, dist.group.WORLD.abort]


def in_one_group_call():
    nccl = ctypes.CDLL(None)
    nccl.ncclGroupStart()
    for abort in aborts:
        abort()
    nccl.ncclGroupEnd()


ways = {"threads": aborts, "group_call": [in_one_group_call]}
for abort in ways[sys.argv[1]]:
    threading.Timer(1, abort).start()
threading.Timer(15, lambda: (print("still stuck"), os._exit(1))).start()
print("released, with", x.item())
os.waitpid(child, 0)
os._exit(0)
