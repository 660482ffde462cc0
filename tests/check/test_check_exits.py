"""Early exits that only some ranks take."""

import pytest
from test_check_rules import PRELUDE, cases, expect

LEAVING = """
def main():
    dist.init_process_group()
    for step in steps:
        if {}:
            {}  # ADJ005
        dist.barrier()
        dist.all_reduce(x)
    dist.destroy_process_group()
main()
"""
EXITS = "return;return -1;continue;break;sys.exit();sys.exit(0);exit();os._exit(0);raise SystemExit"


@pytest.mark.parametrize("statement", EXITS.split(";"))
@pytest.mark.parametrize("condition", ["rank == 0 and os.path.exists('out')", "rank != 0"])
def test_one_finding_at_the_exit(tmp_path, condition, statement):
    expect(tmp_path, {"a.py": PRELUDE + LEAVING.format(condition, statement)})


CORRELATED = """
def evaluate(sharded, mode, group):
    is_fsdp = mode == "fsdp"
    if {} and not dist.get_rank() == 0:
        return
    if {}:
        dist.broadcast(flag, src=0)  # {}
"""


@pytest.mark.parametrize(
    ("leaves", "calls", "code"),
    [
        ("not sharded", "sharded", ""),
        ("not sharded", "sharded and step > 0", ""),
        ("not (sharded or group)", "sharded or group", ""),
        ("sharded", "not sharded", ""),
        ("not self.sharded", "self.sharded", ""),
        ("group is None", "group is not None", ""),
        ("group is None", "group", ""),
        ("mode != 'fsdp'", "mode == 'fsdp'", ""),
        ("mode == 'ddp'", "mode == 'fsdp'", ""),
        ("mode != 'fsdp'", "is_fsdp", ""),
        ("not self.is_sharded()", "self.is_sharded()", ""),
        ("not sharded", "not sharded", "ADJ005"),
        ("mode != 'fsdp'", "not is_fsdp", "ADJ005"),
        ("not sharded", "group", "ADJ005"),
    ],
)
def test_correlated_conditions(tmp_path, leaves, calls, code):
    expect(tmp_path, {"a.py": PRELUDE + CORRELATED.format(leaves, calls, code)})


FUNCTIONS = """
== only the destroy is skipped
def main():
    dist.init_process_group()
    if rank == 0:
        return  # ADJ002
    dist.destroy_process_group()
== a call with a condition of its own is another mistake
def main():
    if rank == 1 and done:
        return  # ADJ005
    dist.barrier()
    if rank == 0:
        dist.all_reduce(x)  # ADJ005
== a return above rank 0 first
def main():
    if rank == 0 and done:
        return  # ADJ005
    if rank != 0:
        dist.barrier()
    download()
    if rank == 0:
        dist.barrier()
== the calls are in helpers
def mean():
    dist.all_reduce(x)
def train():
    if rank == 0:
        if done:
            return  # ADJ005
    mean()
    mean()
train()
== a correlated exit of the others
def evaluate(sharded):
    if not sharded:
        if rank != 0:
            return
    if not sharded:
        return score()
    dist.barrier()
"""


@pytest.mark.parametrize("source", cases(FUNCTIONS))
def test_functions(tmp_path, source):
    expect(tmp_path, {"a.py": PRELUDE + source})
