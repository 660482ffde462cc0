"""Calls that only some ranks reach, inside a job that begins and ends well."""

import pytest
from test_check_rules import cases, expect, job

SOME_RANKS = """\
dist.get_rank() == 0
not dist.get_rank()
rank
0 == rank
rank > 0
rank % 2 == 1
rank in (0, 1)
rank in members
rank == source
rank < half
rank == dist.get_world_size() - 1
rank == 0 and step % 10 == 0
rank == 0 or dist.get_world_size() == 1
not dist.is_initialized() or dist.get_rank() == 0
args.local_rank in [-1, 0]
int(os.environ["RANK"]) == 0
os.getenv("LOCAL_RANK", "0") == "0"
int(os.environ.get("SLURM_PROCID", 0)) != 0
(me := dist.get_rank()) == 0
boss
in_charge()
accelerator.is_main_process
trainer.is_global_zero""".splitlines()

ALL_RANKS = """\
"LOCAL_RANK" in os.environ
os.environ.get("LOCAL_RANK")
os.environ.get("LOCAL_RANK") is not None
int(os.environ.get("RANK", -1)) != -1
args.local_rank != -1
args.local_rank == -1
rank >= 0
rank is not None
rank < dist.get_world_size()
dist.get_world_size() > 1
rank == 0 or args.everywhere
config.lora_rank > 0
rank < torch.cuda.device_count()
dist.is_initialized()
step % 10 == 0""".splitlines()

UNDER = """
rank = dist.get_rank()
boss = rank == 0
def in_charge():
    return dist.get_rank() == 0
if {}:
    dist.all_reduce(x)  # {}
"""


@pytest.mark.parametrize("condition", SOME_RANKS + ALL_RANKS)
def test_conditions(tmp_path, condition):
    expect(
        tmp_path,
        {"a.py": job(UNDER.format(condition, "ADJ005" if condition in SOME_RANKS else ""))},
    )


INSIDE_A_JOB = """
== both branches
if rank == 0:
    dist.broadcast(x, 0)
else:
    dist.broadcast(y, 0)
== a job of two
if rank == 0:
    dist.broadcast(x, 0)
elif rank == 1:
    dist.broadcast(y, 0)
== different collectives
if rank == 0:
    dist.all_reduce(x)  # ADJ005
else:
    dist.barrier()  # ADJ005
== one more on one side
if rank == 0:
    dist.broadcast(x, 0)
    dist.broadcast(y, 0)  # ADJ005
else:
    dist.broadcast(x, 0)
== rank 0 first, and then a stray barrier
if args.local_rank not in [-1, 0]:
    dist.barrier()
download()
if args.local_rank == 0:
    dist.barrier()
if rank == 0:
    dist.barrier()  # ADJ005
== rank 0 first as a generator
@contextmanager
def first(rank):
    if rank != 0:
        dist.barrier()
    try:
        yield
    finally:
        if rank == 0:
            dist.barrier()
with first(rank):
    download()
== rank 0 first as a class
class First:
    def __enter__(self):
        if self.rank != 0:
            dist.barrier()
    def __exit__(self, *error):
        if self.rank == 0:
            dist.barrier()
== rank 0 first with one half in a helper
def wait_for_main():
    if dist.get_rank() != 0:
        dist.barrier()
wait_for_main()
download()
if rank == 0:
    dist.barrier()
== rank 0 works while the others wait
try:
    if rank == 0:
        upload()
finally:
    dist.barrier()
== send and recv
if rank == 0:
    dist.send(x, 1)
elif rank == 1:
    dist.recv(x, 0)
== subgroups
pair = dist.new_group([0, 1])
everyone = dist.new_group(backend="gloo")
if rank in (0, 1):
    dist.all_reduce(x, group=pair)
    dist.barrier(pair)
    dist.destroy_process_group(pair)
    dist.new_group([0, 1], use_local_synchronization=True)
    dist.new_group([0, 1])  # ADJ005
    dist.all_gather(x, y, group=everyone)  # ADJ005
    dist.broadcast(x, 0, dist.group.WORLD)  # ADJ005
== new_group for members only
for ranks in layout:
    if rank in ranks:
        mine = dist.new_group(ranks)  # ADJ005
== helpers
def mean(x, group=None):
    if dist.get_world_size() < 2:
        return x
    dist.all_reduce(x, group=group)
def log(x, synced=False):
    print(mean(x) if synced else x)
def report(x):
    log(x, synced=True)
if rank == 0:
    mean(x)  # ADJ005
    mean(x, pair)
    log(x)
    log(x, args.synced)
    report(x)  # ADJ005
== a helper's own mistake is told once
def save():
    if dist.get_rank() == 0:
        dist.barrier()  # ADJ005
save()
== a helper on the other side
def receive():
    dist.broadcast(x, 0)
if rank == 0:
    dist.broadcast(x, 0)
else:
    receive()
== a callback on the other side
def objective():
    dist.broadcast(x, 0)
if rank == 0:
    study.optimize(objective)
else:
    dist.broadcast(x, 0)
== an unseen barrier on the other side
if rank == 0:
    dist.barrier()
else:
    accelerator.wait_for_everyone()
== methods and properties
class Base:
    def mean(self):
        dist.all_reduce(self.x)
class Trainer(Base):
    def __init__(self):
        self.me = dist.get_rank()
    @property
    def logs(self):
        return self.me == 0
    def step(self):
        if self.logs:
            self.mean()  # ADJ005
trainer = Trainer()
if rank == 0:
    trainer.mean()  # ADJ005
== early return
def save():
    if dist.get_rank() != 0:
        return
    dist.barrier()  # ADJ005
== early return after a barrier
def save():
    if dist.get_rank() != 0:
        dist.barrier()
        return
    write()
    dist.barrier()
== early return after the collective
def save():
    dist.all_reduce(x)
    if dist.get_rank() != 0:
        return
    write()
== continue
for step in steps:
    dist.all_reduce(x)
    if rank != 0:
        continue
    dist.barrier()  # ADJ005
== break on one rank
for step in steps:
    dist.all_reduce(x)
    if rank == 0:
        if converged():
            break  # ADJ005
== break that was agreed
for step in steps:
    stop = [rank == 0 and converged()]
    dist.broadcast_object_list(stop)
    if stop[0]:
        break
== an error on one rank
if rank == 0 and not found:
    raise ValueError
if rank == 0 and not found:
    sys.exit(1)
dist.barrier()
== each rank in turn
for turn in range(size):
    if rank == turn:
        print(x)
    dist.barrier()
== expressions and match
rank == 0 and dist.barrier()  # ADJ005
y = dist.all_reduce(x) if rank == 0 else None  # ADJ005
match rank:
    case 0:
        dist.gather(x)  # ADJ005
== wrapping a model
if rank == 0:
    torch.nn.parallel.DistributedDataParallel(net)  # ADJ005
== a tensor's rank
rank = x.dim()
if rank == 2:
    dist.all_reduce(x)
== a constant that is the size
WORLD_SIZE = 2
if rank < WORLD_SIZE:
    dist.barrier()
== a constant that is no rank
LAUNCHER = -1
if rank != LAUNCHER:
    dist.barrier()
== spawn's first argument
def worker(gpu):
    if gpu == 0:
        dist.barrier()  # ADJ005
torch.multiprocessing.spawn(worker)
== a rank in an attribute of the arguments
def set_up(args):
    args.gpu = int(os.environ["LOCAL_RANK"])
    args.saves = args.output and args.gpu == 0
    args.seed = 0
def train(args):
    if args.gpu == 0:
        dist.barrier()  # ADJ005
    if args.saves:
        dist.all_reduce(x)  # ADJ005
    if args.seed == 0 or other.gpu == 0:
        dist.broadcast(x, 0)
== a rank that is passed to a constructor
class Trainer:
    def __init__(self, gpu_id, epochs):
        self.gpu_id, self.epochs = gpu_id, epochs
    def save(self):
        if self.gpu_id == 0:
            dist.barrier()  # ADJ005
        if self.epochs == 0:
            dist.all_reduce(x)
def worker(index):
    Trainer(index, epochs=3).save()
torch.multiprocessing.spawn(worker)
== a rank in a record
context = Context(me=dist.get_rank(), size=dist.get_world_size())
if context.me == 0:
    dist.barrier()  # ADJ005
if context.size > 1:
    dist.all_reduce(x)
== a rank among several results
def whereabouts():
    if not dist.is_initialized():
        return 1, 0
    return dist.get_world_size(), dist.get_rank()
class Trainer:
    def __init__(self):
        self.count, self.me = whereabouts()
    def save(self):
        if self.me == 0:
            dist.barrier()  # ADJ005
        if self.count > 1:
            dist.all_reduce(x)
== a parameter that is only sometimes a rank
def wait(level):
    if level == 0:
        dist.barrier()
wait(dist.get_rank())
wait(depth)
== a helper's mistake is not told again at its call
def save():
    if dist.get_rank() == 0:
        dist.barrier()  # ADJ005
if rank == 0:
    save()
== torch's other paths
import torch.distributed.nn
import torch.distributed._functional_collectives as functional
from torch.distributed import distributed_c10d as c10d
from torch.distributed.nn.functional import all_gather
if rank == 0:
    c10d.barrier()  # ADJ005
    all_gather(x)  # ADJ005
    all_gather(x, pair)
    torch.distributed.nn.all_reduce(x)  # ADJ005
    functional.broadcast(x, 0, dist.group.WORLD)  # ADJ005
    functional.broadcast(x, 0, mesh)
    dist._all_gather_base(x, y)  # ADJ005
== the same collective by two paths
from torch.distributed.nn import all_reduce
if rank == 0:
    all_reduce(x)
else:
    dist.all_reduce(x)
== a test of the failure
if rank == 0:
    with pytest.raises(RuntimeError):
        dist.barrier()
== other things of the same name
from functools import reduce
if rank == 0:
    reduce(add, xs)
    torch.gather(x, 0, index)
    threads.barrier()
== destructors
def release():
    dist.barrier()
class Trainer:
    def __del__(self):
        print(dist.get_rank())
        release()  # ADJ004
        if dist.is_initialized():
            dist.destroy_process_group()  # ADJ004
"""


@pytest.mark.parametrize("source", cases(INSIDE_A_JOB))
def test_inside_a_job(tmp_path, source):
    expect(tmp_path, {"a.py": job(source)})
