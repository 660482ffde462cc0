"""What each rule finds and leaves alone. A comment `# ADJ00n` marks an expected finding."""

import re
import textwrap

import pytest

from adjourn._check import engine
from adjourn._check.settings import Settings

PRELUDE = "import os, sys, torch, adjourn\nimport torch.distributed as dist\n"


@pytest.fixture
def expect(tmp_path):
    def check(files):
        expected = set()
        for name, text in files.items():
            text = textwrap.dedent(text)
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            for number, line in enumerate(text.splitlines(), 1):
                expected |= {(name, number, code) for code in re.findall(r"ADJ\d+", line)}
        outcome = engine.check([tmp_path / name for name in files], Settings(None, frozenset()))
        assert outcome.problems == []
        found = [(str(f.path.relative_to(tmp_path)), f.line, f.code) for f in outcome.findings]
        assert sorted(found) == sorted(expected)

    return check


def cases(text):
    """Sources, each under a line `== its name`."""
    parts = re.split(r"^== (.*)\n", text, flags=re.MULTILINE)[1:]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [pytest.param(source, id=name) for name, source in pairs]


def job(body):
    return f"{PRELUDE}dist.init_process_group()\n{body}\ndist.destroy_process_group()\n"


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
def test_conditions(expect, condition):
    expect({"a.py": job(UNDER.format(condition, "ADJ005" if condition in SOME_RANKS else ""))})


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
    dist.all_reduce(x)  # ADJ005
    if rank == 0:
        if converged():
            break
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
def test_inside_a_job(expect, source):
    expect({"a.py": job(source)})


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
== in adjourn's care
def train():
    dist.device_mesh.init_device_mesh("cuda", (8,))
    try:
        step()
    finally:
        dist.barrier()
with adjourn.process_group() as group:
    train()
dist.barrier()  # ADJ006
== in adjourn's care until close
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
def test_scripts(expect, source):
    expect({"a.py": PRELUDE + source})


HELPERS = f"""{PRELUDE}
def begin():
    dist.init_process_group()  # {{}}
def end():
    dist.destroy_process_group()
def mean():
    dist.all_reduce(x)
def leads():
    return dist.get_rank() == 0
"""


def test_calls_are_followed_into_other_files(expect):
    main = """
        import tools
        from tools.comm import mean as average, end
        tools.begin()
        if tools.comm.leads():
            average()  # ADJ005
        end()
        average()  # ADJ006
    """
    package = {"tools/__init__.py": "from .comm import *", "tools/comm.py": HELPERS}
    expect({"main.py": main, **package})


def test_a_file_that_only_borrows_its_condition(expect):
    main = "from comm import leads, mean\nif leads():\n    mean()  # ADJ005"
    expect({"comm.py": HELPERS, "main.py": main})


def test_one_scripts_destroy_does_not_excuse_another(expect):
    expect({"good.py": job(""), "bad.py": PRELUDE + "dist.init_process_group()  # ADJ001"})


def test_nor_does_a_method_of_the_same_name(expect):
    good = "class Job:\n    def train(self):\n        dist.destroy_process_group()"
    bad = "dist.init_process_group()  # ADJ001\nmodel.train()"
    expect({"good.py": PRELUDE + good, "bad.py": PRELUDE + bad})


def test_the_script_that_forgets_a_shared_helper_is_blamed(expect):
    good, bad = "import comm\ncomm.begin()\ncomm.end()", "import comm\ncomm.begin()  # ADJ001"
    expect({"comm.py": HELPERS, "good.py": good, "bad.py": bad})


def test_a_shared_helper_that_no_script_ends(expect):
    expect({"comm.py": HELPERS.format("ADJ001"), "bad.py": "import comm\ncomm.begin()"})


@pytest.mark.parametrize("ends", [True, False])
def test_a_library_that_opens_in_one_file_and_ends_in_another(expect, ends):
    state = f"""
        import torch
        class State:
            def __init__(self):
                if not torch.distributed.is_initialized():
                    torch.distributed.init_process_group()  # {"" if ends else "ADJ001"}
    """
    facade = f"""
        import torch
        from .state import State
        class Runner:
            def __init__(self):
                self.state = State()
            def finish(self):
                {"torch.distributed.destroy_process_group()" if ends else "pass"}
    """
    files = {"__init__.py": "", "state.py": state, "runner.py": facade}
    files["demo.py"] = "from kit.runner import Runner\nRunner()"
    expect({f"src/kit/{name}": text for name, text in files.items()})
