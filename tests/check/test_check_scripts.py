"""How whole scripts open and end their group."""

import pytest
from test_check_rules import PRELUDE, cases, expect

SCRIPTS = """
== no destroy
dist.init_process_group()  # ADJ001
== aliases
from torch import distributed as d
from torch.distributed import init_process_group as begin, barrier
begin()  # ADJ001
wait = d.barrier
if d.get_rank() == 0:
    wait()  # ADJ005
    barrier()  # ADJ005
== star import
from torch.distributed import *
init_process_group()  # ADJ001
== optional import
try:
    import torch.distributed as c10d
except ImportError:
    c10d = None
c10d.init_process_group()  # ADJ001
== shadowed
def main(dist):
    dist.init_process_group()
== mesh
from torch.distributed.device_mesh import init_device_mesh
def main():
    init_device_mesh("cuda", (8,))  # ADJ001
    init_device_mesh("cuda", (2, 4))
main()
== mesh in an open group
dist.init_process_group()  # ADJ001
dist.device_mesh.init_device_mesh("cuda", (8,))
== only a subgroup is destroyed
dist.init_process_group()  # ADJ001
pair = dist.new_group([0, 1])
dist.destroy_process_group(pair)
== a cleanup that nothing calls
def setup():
    dist.init_process_group()  # ADJ001
def cleanup():
    dist.destroy_process_group()
def worker(rank):
    setup()
if __name__ == "__main__":
    torch.multiprocessing.spawn(worker)
== a close that nothing calls
class Trainer:
    def __init__(self):
        dist.init_process_group()  # ADJ001
    def close(self):
        dist.destroy_process_group()
Trainer()
== a close that something calls
class Trainer:
    def __init__(self):
        dist.init_process_group()
    def close(self):
        dist.destroy_process_group()
def finish(trainer):
    trainer.close()
finish(Trainer())
== helpers for others to call
logger = getLogger()
def setup():
    dist.init_process_group()
def cleanup():
    dist.destroy_process_group()
== opened in a builder, under a test of the launcher
def build():
    place = os.environ.get("LOCAL_RANK")
    if place is not None:
        dist.init_process_group()  # ADJ001
def train():
    build().run()
if __name__ == "__main__":
    train()
== opened and destroyed under tests of the launcher
def train():
    if os.environ.get("LOCAL_RANK") is not None:
        dist.init_process_group()
    run()
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
== a hook
dist.init_process_group()
atexit.register(dist.destroy_process_group)
== a teardown out of sight
from utils import cleanup
dist.init_process_group()
cleanup()
== a teardown that is named for the group
import toolkit
dist.init_process_group()
toolkit.cleanup_distributed()
== teardowns of other things
import cv2, glfw, pynvml, mlflow, RPi.GPIO as GPIO
from megatron.core import parallel_state
dist.init_process_group()  # ADJ001
cv2.destroyAllWindows()
glfw.destroy_window(window)
pynvml.nvmlShutdown()
mlflow.shutdown()
GPIO.cleanup()
parallel_state.destroy_model_parallel()
window.destroy()
plot.close_distribution()
== Accelerate ends the group
from accelerate import Accelerator
dist.init_process_group()
accelerator = Accelerator()
accelerator.end_training()
accelerator.end_training()
dist.barrier()  # ADJ006
== several ways to open
def by_slurm():
    dist.init_process_group(init_method=url)  # ADJ001
def by_torchrun():
    if gpus:
        dist.init_process_group("nccl")
    else:
        dist.init_process_group("gloo")
def set_up():
    by_slurm() if slurm else by_torchrun()
== torch's base class ends the group
from torch.testing._internal.common_distributed import MultiProcessTestCase
class TestIt(MultiProcessTestCase):
    def test_it(self):
        dist.init_process_group()
if __name__ == "__main__":
    run_tests()
== a decorator out of sight holds the group
from testing import distributed_test
@distributed_test(world_size=2)
def sharding():
    dist.init_device_mesh("cpu", (2,))
sharding()
== a fixture holds the group
def test_sharding(group):
    dist.init_device_mesh("cpu", (2,))
== a decorator that holds no group
import hydra
@hydra.main()
def main(config):
    dist.init_device_mesh("cpu", (2,))  # ADJ001
main()
== destroy on the way to an error
def validate():
    if epochs < 0:
        dist.destroy_process_group()
        raise ValueError
dist.init_process_group()
if rank == 0:
    validate()
if rank == 0 and not found:
    dist.destroy_process_group()
    sys.exit(1)
dist.destroy_process_group()
== opened again
dist.init_process_group()
dist.destroy_process_group()
dist.init_process_group()  # ADJ001
dist.barrier()
== destroy on rank 0
dist.init_process_group()
if dist.get_rank() == 0:
    dist.destroy_process_group()  # ADJ002
== destroy after the others have left
dist.init_process_group()
if dist.get_rank() != 0:
    sys.exit(0)
dist.destroy_process_group()  # ADJ002
== destroy on both ways
def main():
    dist.init_process_group()
    if dist.get_rank() != 0:
        dist.destroy_process_group()
        return
    dist.get_rank()
    dist.destroy_process_group()
== destroy by a helper on rank 0
def cleanup():
    dist.destroy_process_group()
dist.init_process_group()
if rank == 0:
    cleanup()  # ADJ002
== decorators
def solo(function):
    def wrapper():
        if dist.get_rank() == 0:
            function()
    return wrapper
@solo
def one():
    dist.destroy_process_group()  # ADJ002
@accelerator.on_main_process
def two():
    dist.destroy_process_group()  # ADJ002
@rank_zero_only
def three():
    dist.barrier()  # ADJ005
@timed
def four():
    dist.destroy_process_group()
== both under the same condition
if rank < 2:
    dist.init_process_group()
    dist.barrier()
if rank < 2:
    dist.destroy_process_group()
== finally
def cleanup():
    dist.destroy_process_group()
dist.init_process_group()
try:
    train()
finally:
    dist.barrier()  # ADJ003
    if dist.is_initialized():
        cleanup()  # ADJ003
== finally, on success only
dist.init_process_group()
ok = False
try:
    train()
    ok = True
finally:
    if ok:
        dist.barrier()
    if sys.exc_info()[0] is None:
        dist.destroy_process_group()
== finally with no peers
dist.init_process_group("gloo", rank=0, world_size=1)
try:
    test()
finally:
    dist.destroy_process_group()
== else
dist.init_process_group()
try:
    train()
except Exception:
    raise
else:
    dist.destroy_process_group()
== use after destroy
def say():
    print(dist.get_rank())
def safe_rank():
    return dist.get_rank() if dist.is_initialized() else 0
dist.init_process_group()
if dist.is_initialized():
    dist.destroy_process_group()
dist.barrier()  # ADJ006
say()  # ADJ006
safe_rank()
if dist.is_initialized():
    dist.barrier()
if dist.get_rank() == 0:  # ADJ006
    dist.is_initialized()
dist.destroy_process_group()  # ADJ006
== use after a helper's destroy
def cleanup():
    dist.barrier()
    dist.destroy_process_group()
def main(args):
    if args.distributed:
        cleanup()
    if args.distributed:
        dist.all_reduce(x)  # ADJ006
== destroy on another path
def main():
    if dry_run:
        dist.destroy_process_group()
        return
    try:
        train()
    except Exception:
        dist.destroy_process_group()
        raise
    dist.barrier()
    dist.destroy_process_group()
== init in each round
for phase in phases:
    dist.init_process_group()
    dist.barrier()
    dist.destroy_process_group()
== a helper that opens again if it must
def phase():
    if not dist.is_initialized():
        dist.init_process_group()
    dist.barrier()
    dist.destroy_process_group()
phase()
phase()
== destroy in each round
dist.init_process_group()
for epoch in epochs:
    dist.barrier()  # ADJ006
    if dist.is_initialized():
        dist.destroy_process_group()
== destroy in the last round
dist.init_process_group()
for epoch in epochs:
    if epoch == last:
        dist.barrier()
        dist.destroy_process_group()
== use of a destroyed subgroup
def main():
    pair = dist.new_group([0, 1])
    dist.destroy_process_group(pair)
    dist.barrier()
    dist.barrier(group=pair)  # ADJ006
    for each in groups:
        dist.destroy_process_group(each)
== a context manager of one's own
@contextmanager
def opened():
    dist.init_process_group()
    yield
    dist.destroy_process_group()
with opened():
    dist.barrier()
== in a managed group
def train():
    dist.device_mesh.init_device_mesh("cuda", (8,))
    try:
        step()
    finally:
        dist.barrier()
with adjourn.process_group() as group:
    train()
dist.barrier()  # ADJ006
== in a managed group until close
group = adjourn.process_group()
try:
    dist.barrier()
finally:
    group.close()
dist.get_rank()  # ADJ006
== attempts
for attempt in adjourn.attempts(3):
    with attempt as group:
        dist.barrier()
== recursion
def ping():
    pong()
def pong():
    ping()
    dist.barrier()
a = b
b = a
if a():
    ping()
"""


@pytest.mark.parametrize("source", cases(SCRIPTS))
def test_scripts(tmp_path, source):
    expect(tmp_path, {"a.py": PRELUDE + source})
