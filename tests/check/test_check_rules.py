"""The rules across files, and helpers. A comment `# ADJ00n` marks an expected finding."""

import re
import textwrap

import pytest

from adjourn._check import engine
from adjourn._check.inputs.settings import Settings

PRELUDE = "import os, sys, torch, adjourn\nimport torch.distributed as dist\n"


def expect(tmp_path, files):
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


def cases(text):
    """Sources, each under a line `== its name`."""
    parts = re.split(r"^== (.*)\n", text, flags=re.MULTILINE)[1:]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [pytest.param(source, id=name) for name, source in pairs]


def job(body):
    return f"{PRELUDE}dist.init_process_group()\n{body}\ndist.destroy_process_group()\n"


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


def test_calls_are_followed_into_other_files(tmp_path):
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
    expect(tmp_path, {"main.py": main, **package})


def test_a_file_that_only_borrows_its_condition(tmp_path):
    main = "from comm import leads, mean\nif leads():\n    mean()  # ADJ005"
    expect(tmp_path, {"comm.py": HELPERS, "main.py": main})


def test_one_scripts_destroy_does_not_excuse_another(tmp_path):
    expect(
        tmp_path, {"good.py": job(""), "bad.py": PRELUDE + "dist.init_process_group()  # ADJ001"}
    )


def test_nor_does_a_method_of_the_same_name(tmp_path):
    good = "class Job:\n    def train(self):\n        dist.destroy_process_group()"
    bad = "dist.init_process_group()  # ADJ001\nmodel.train()"
    expect(tmp_path, {"good.py": PRELUDE + good, "bad.py": PRELUDE + bad})


def test_the_script_that_forgets_a_shared_helper_is_blamed(tmp_path):
    good, bad = "import comm\ncomm.begin()\ncomm.end()", "import comm\ncomm.begin()  # ADJ001"
    expect(tmp_path, {"comm.py": HELPERS, "good.py": good, "bad.py": bad})


def test_a_shared_helper_that_no_script_ends(tmp_path):
    expect(tmp_path, {"comm.py": HELPERS.format("ADJ001"), "bad.py": "import comm\ncomm.begin()"})


@pytest.mark.parametrize("ends", [True, False])
def test_a_library_that_opens_in_one_file_and_ends_in_another(tmp_path, ends):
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
    expect(tmp_path, {f"src/kit/{name}": text for name, text in files.items()})


def test_a_rank_that_another_file_stores(tmp_path):
    setup = "def set_up(args):\n    args.gpu = dist.get_rank()"
    main = "import launch\nlaunch.set_up(args)\nif args.gpu == 0:\n    dist.barrier()  # ADJ005"
    apart = "if args.gpu == 0:\n    dist.barrier()"
    files = {"launch.py": setup, "main.py": main, "apart.py": apart}
    expect(tmp_path, {name: PRELUDE + text for name, text in files.items()})


def test_a_model_and_a_rank_that_another_file_passes(tmp_path):
    loop = """
        class Loop:
            def __init__(self, net, gpu):
                self.net, self.gpu = net, gpu
            def run(self):
                if self.gpu == 0:
                    self.net(x)  # ADJ005
    """
    main = "from loop import Loop\nLoop(torch.nn.parallel.DistributedDataParallel(net), dist.get_rank()).run()"
    expect(tmp_path, {"loop.py": loop, "main.py": job(main)})


def test_a_decorator_and_a_base_class_from_another_file_hold_the_group(tmp_path):
    harness = """
def in_a_job(function):
    def wrapper():
        dist.init_process_group()
        function()
        dist.destroy_process_group()
    return wrapper
class Case:
    def setUp(self):
        dist.init_process_group()
    def tearDown(self):
        dist.destroy_process_group()
"""
    uses = """
from harness import Case, in_a_job
@in_a_job
def sharding():
    dist.init_device_mesh("cpu", (2,))
class Sharding(Case):
    def build(self):
        dist.init_device_mesh("cpu", (2,))
"""
    expect(tmp_path, {"harness.py": PRELUDE + harness, "uses.py": PRELUDE + uses})


def test_a_resumed_loop_must_be_outermost_and_inside_resumed_loops_only(tmp_path):
    source = """
        import adjourn
        for fold in folds:
            state = adjourn.keep()
            for epoch in state.resume(range(3)):
                for i, batch in state.resume(enumerate(loader)):
                    state.commit()
                for i, batch in enumerate(state.resume(loader)):  # ADJ007
                    state.commit()
                while more():
                    for batch in tqdm(state.resume(loader)):  # ADJ007
                        state.commit()
                    for batch in player.resume(loader):
                        database.commit()
    """
    expect(tmp_path, {"train.py": source})
