"""The script handles the error of a barrier whose peer has gone on to upload."""

import datetime
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=20))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
if dist.get_rank() == 0:
    try:
        dist.barrier()
    except RuntimeError:
        print("RESULT peer has gone; going on alone")
    time.sleep(1)
    print("RESULT saved")
else:
    dist.destroy_process_group()
    time.sleep(6)
    print("RESULT uploaded")
