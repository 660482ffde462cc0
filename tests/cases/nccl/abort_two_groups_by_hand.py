"""No adjourn. Another thread aborts the world and a subgroup while the device waits in the world.

This shows which way of aborting gets through: torch's own, or one thread for each group.
Right: "released".
"""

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
ways = {
    "torch": [dist.distributed_c10d._abort_process_group],
    "threads": [sub.abort, dist.group.WORLD.abort],
}
for abort in ways[sys.argv[1]]:
    threading.Timer(1, abort).start()
threading.Timer(15, lambda: (print("still stuck"), os._exit(1))).start()
print("released, with", x.item())
os.waitpid(child, 0)
os._exit(0)
