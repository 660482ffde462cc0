"""One rank starts itself again under a profiler."""

import os
import sys

if os.environ["RANK"] == "0" and not os.environ.get("PROFILED"):
    os.environ["PROFILED"] = "1"
    os.execv(sys.executable, [sys.executable, "-m", "cProfile", "-o", "rank0.prof", *sys.argv])
import datetime

import torch.distributed as dist

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=25))
dist.barrier()
print("RESULT done")
dist.destroy_process_group()
