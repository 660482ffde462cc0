"""A rank that is kept in an object."""

import pytest
from test_check_rules import PRELUDE, cases, expect

OBJECTS = """
== a field of a dataclass that a function returns
@dataclass
class Env:
    size: int
    me: int
def detect():
    return Env(dist.get_world_size(), dist.get_rank())
env = detect()
if env.me == 0:
    dist.barrier()  # ADJ005
if env.size > 1:
    dist.all_reduce(x)
== an object that is passed on
class Context:
    def __init__(self):
        self.leads = dist.get_rank() == 0
def save(context):
    if context.leads:
        dist.barrier()  # ADJ005
save(Context())
== arguments under another name
def train(options):
    if options.index == 0:
        dist.barrier()  # ADJ005
def main(args):
    args.index = dist.get_rank()
    train(args)
== an attribute of a class
class State:
    me = 0
State.me = dist.get_rank()
if State.me == 0:
    dist.barrier()  # ADJ005
== a key and getattr
if config["rank"] == 0:
    dist.barrier()  # ADJ005
if getattr(config, "local_rank", 0) == 0:
    dist.all_reduce(x)  # ADJ005
if config["seed"] == 0:
    dist.broadcast(x, 0)
== an object that is only sometimes the one with a rank
def save(context):
    if context.index == 0:
        dist.barrier()
save(Namespace(index=dist.get_rank()))
save(batch)
== an object that leads to itself
def walk(node):
    node = node.next
    if node.index == 0:
        dist.barrier()
    return walk(node.next)
walk(walk(start))
"""


@pytest.mark.parametrize("source", cases(OBJECTS))
def test_objects(tmp_path, source):
    expect(tmp_path, {"a.py": PRELUDE + source})
