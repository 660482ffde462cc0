"""Small forms of code from real projects, each named for what must happen."""

import pytest
from test_check_rules import cases, expect

CASES = """
== correlated conditions are correct
import torch.distributed as dist
def evaluate(sharded, flag):
    if not sharded and not dist.get_rank() == 0:
        return
    if sharded:
        dist.broadcast(flag, src=0)
== with_comms is correct
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms
class TestIt(DTensorTestBase):
    @with_comms
    def test_it(self):
        init_device_mesh("cpu", (2,))
== Accelerate's collectives are found
from accelerate import Accelerator
accelerator = Accelerator()
if accelerator.is_main_process:
    accelerator.wait_for_everyone()  # ADJ005
    accelerator.gather_for_metrics([1])  # ADJ005
== a leak beside destroyAllWindows is found
import cv2
import torch.distributed as dist
dist.init_process_group("gloo")  # ADJ001
dist.barrier()
cv2.destroyAllWindows()
== a save and a forward are found
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
if dist.get_rank() == 0:
    dcp.save(model.state_dict(), checkpoint_id="x")  # ADJ005
    model(torch.ones(1))  # ADJ005
dist.destroy_process_group()
== one finding at the return
import os
import torch.distributed as dist
def main():
    dist.init_process_group("gloo")
    if dist.get_rank() == 0 and os.path.exists("out"):
        return  # ADJ005
    dist.barrier()
    dist.barrier()
    dist.destroy_process_group()
main()
== the other branch answers a broadcast
import torch.distributed as dist
def evaluate(parallel):
    if not parallel or dist.get_rank() == 0:
        if parallel:
            dist.broadcast(score(), 0)
    else:
        dist.broadcast(result, 0)
== a guard that also allows a single process is found
import torch.distributed as dist
if not args.distributed or args.rank == 0:
    dist.barrier()  # ADJ005
== a switch that is turned off before the return is correct
import torch.distributed as dist
def validate(shared):
    if shared and few:
        shared = False
        if dist.get_rank() != 0:
            return
    if shared:
        dist.barrier()
== a second destroy that may fail is correct
import contextlib
import torch.distributed as dist
dist.init_process_group()
dist.destroy_process_group()
with contextlib.suppress(AssertionError):
    dist.destroy_process_group()
try:
    dist.destroy_process_group()
except AssertionError:
    pass
== a fake group needs no destroy
import torch.distributed as dist
dist.init_process_group("fake", rank=0, world_size=8, store=store)
== one finding for a file with two ways to open
import torch.distributed as dist
def by_slurm():
    dist.init_process_group(init_method=url)  # ADJ001
def by_torchrun():
    dist.init_process_group()
"""


@pytest.mark.parametrize("source", cases(CASES))
def test_case(tmp_path, source):
    expect(tmp_path, {"a.py": source})
