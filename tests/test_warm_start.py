"""A forked rank must be like a new interpreter."""

import gzip
import json
import re
import sys

import psutil
import pytest
from harness import is_alive, until

from adjourn._launch import leading, warmth
from adjourn._launch.job import MODULE, SCRIPT, Program

PROBE = """
import sys
names = {name: type(value).__name__ for name, value in list(globals().items())}
import __main__, gc, json, multiprocessing, os, pickle, signal, threading
import torch, torch.distributed.nn

class Config: ...

def child(queue):
    queue.put(os.path.basename(sys.modules["__mp_main__"].__file__))

if __name__ == "__main__":
    queue = multiprocessing.get_context("spawn").SimpleQueue()
    process = multiprocessing.get_context("spawn").Process(target=child, args=(queue,))
    process.start()
    facts = dict(
        names=names, file=__file__, spec=getattr(__spec__, "name", None), package=__package__,
        argv=sys.argv[:-1], path=[p for p in sys.path if "/tmp" not in p[-13:]], is_main=vars(__main__) is globals(), child=queue.get(),
        pickled=type(pickle.loads(pickle.dumps(Config()))).__module__, gc=gc.isenabled(),
        threads=threading.active_count(), torch_threads=torch.get_num_threads(),
        handlers=[str(signal.getsignal(number)) for number in (1, 2, 3, 10, 12, 13, 15, 17)],
        wakeup=signal.set_wakeup_fd(-1), mask=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        stdout=[sys.stdout.write_through, sys.stdout.encoding, sys.stderr.errors, sys.stdout.name],
        importer=__import__.__name__,
    )
    process.join()
    multiprocessing.resource_tracker._resource_tracker._stop()  # it would outlive plain Python
    json.dump(facts, open(sys.argv[-1], "w"))
"""


@pytest.mark.parametrize("program", [["app/probe.py"], ["-m", "app.probe"]])
@pytest.mark.every(2)
def test_the_script_cannot_tell(run, program):
    run.write(PROBE, "app/probe.py", prelude="")
    run.write("", "app/__init__.py", prelude="")
    run.start(sys.executable, "-u", *program, "--flag", "fresh").ends(0)
    run.launch(*program, "--flag", "warm", ranks=1).ends(0).never_says("cold")
    fresh, warm = (json.loads((run.folder / name).read_text()) for name in ("fresh", "warm"))
    assert warm == fresh


@pytest.mark.parametrize("fails", [False, True])
def test_threads_exit_hooks_and_open_files_come_before_the_end(run, fails):
    job = run.adjourn(
        f"""
        import atexit, gzip, threading
        dist.init_process_group("gloo")
        plain, packed = open(f"plain{{rank}}", "w"), gzip.open(f"packed{{rank}}", "wt")
        plain.write("kept"); packed.write("kept")
        atexit.register(lambda: say("exit hook", dist.get_rank()))
        threading.Thread(target=lambda: (time.sleep(0.5), say("thread", dist.get_rank()))).start()
        dist.barrier()
        assert not {fails}
        """
    )
    job.ends(int(fails)).says("exit hook 0", "exit hook 1", "thread 0", "thread 1")
    assert (run.folder / "plain1").read_text() == "kept"
    if fails:  # Python's own shutdown makes no such promise for a compressed file
        assert gzip.decompress((run.folder / "packed1").read_bytes()) == b"kept"


def test_warm_ranks_have_their_own_seeds_on_every_attempt(run):
    job = run.adjourn(
        """
        import random, numpy
        say("draws", torch.rand(1).item(), numpy.random.rand(), random.random())
        dist.init_process_group("gloo")
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        """,
        "--max-restarts=1",
    )
    draws = [
        line.split()[1:]
        for line in job.ends(0).never_says("cold").lines
        if line.startswith("draws")
    ]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [4, 4, 4]


@pytest.mark.slow
def test_a_setting_that_only_shows_at_run_time_starts_cold(run):
    source = """
        import os
        getattr(os, "environ")["OMP_NUM_THREADS"] = "2"
        import torch
        assert torch.get_num_threads() == 2
    """
    job = run.launch(run.write(source, prelude="")).ends(0)
    assert job.lines == ["adjourn: starting cold: OMP_NUM_THREADS is set before torch is imported"]


@pytest.mark.slow
def test_a_module_of_the_users_is_not_hidden_by_a_preloaded_one(run):
    run.write("mine = True", "psutil.py", prelude="")
    run.adjourn("import psutil; assert psutil.mine").ends(0).says("starting cold: psutil.py")


@pytest.mark.slow
def test_a_flag_forces_a_cold_start(run):
    source = "import sys; assert 'torch' not in sys.modules; import torch"
    assert run.launch("--cold", run.write(source, prelude=""), ranks=1).ends(0).output == ""


@pytest.mark.parametrize(
    ("source", "warm"),
    [
        ("import os, torch\nos.environ['MASTER_PORT'] = '1'", True),
        ("import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '1'\nimport torch", True),
        ("import os\nos.environ.setdefault('OMP_NUM_THREADS', '4')\nimport torch", True),
        ("import os, torch\nos.environ[name] = value", True),
        ("import os\nos.environ[name] = value\nimport torch", False),
        ("from os import environ\nenviron.update(MKL_NUM_THREADS='2')\nimport torch", False),
        ("import os\ndel os.environ['OMP_NUM_THREADS']\nimport torch", False),
        ("import os, torch\nos.environ['TORCHDYNAMO_DISABLE'] = '1'", False),
        ("import dotenv\ndotenv.load_dotenv()\nimport torch", False),
        ("from settings import threads\nimport torch", False),
        ("def broken(:", True),
    ],
)
def test_reading_the_source(tmp_path, source, warm):
    (tmp_path / "train.py").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    (tmp_path / "settings").mkdir()
    (tmp_path / "settings" / "__init__.py").write_text("from . import inner")
    (tmp_path / "settings" / "inner.py").write_text("import os\nos.putenv('OMP_NUM_THREADS', '8')")
    plan = warmth.plan(
        Program(SCRIPT, str(tmp_path / "train.py")), str(tmp_path), {"OMP_NUM_THREADS": "1"}
    )
    assert (plan.warm, bool(plan.reason)) == (warm, not warm)


LIBRARY = """
    import os
    RANK = os.environ["RANK"]
    print(f"imported for {RANK}", flush=True)
"""
RESTARTS = """
    import os
    import helpers
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    assert helpers.library.RANK == os.environ["RANK"] and not helpers.library.__dict__.get("used")
    helpers.library.used = True
    assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "2", "again"
"""


@pytest.mark.parametrize(
    ("also", "imports"),
    [
        ("copy = dict(os.environ)", 1),
        ("ATTEMPT = os.getenv('TORCHELASTIC_RESTART_COUNT')", 3),
        (
            "import threading, time; threading.Thread(target=time.sleep, args=[600], daemon=True).start()",
            3,
        ),
        ("log = open('library.log', 'a')", 3),
    ],
)
@pytest.mark.every(2)
def test_third_party_imports_are_kept_for_each_rank_where_that_is_safe(run, also, imports):
    run.write(f"{LIBRARY}    {also}", "site-packages/library.py", prelude="")
    run.write("import library\nprint('own module', flush=True)", "helpers.py", prelude="")
    name = run.write(RESTARTS, prelude="")
    job = run.launch(
        "--max-restarts=2", name, env={"PYTHONPATH": str(run.folder / "site-packages")}
    ).ends(0)
    counts = [job.output.count(text) for text in ("imported for 0", "imported for 1", "own module")]
    assert counts == [imports, imports, 6], job.output


def test_a_restart_takes_the_forks_that_wait_and_does_without_a_dead_one(run):
    job = run.adjourn(
        """
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        dist.init_process_group("gloo")
        say("attempt", attempt, "pid", os.getpid(), "leads", os.getsid(0) == os.getpid())
        while attempt == "0":
            assert not os.path.exists("fail")
            time.sleep(0.01)
        """,
        "--max-restarts=1",
    ).wait_for("attempt 0", 2)

    def pids(attempt):
        return {
            int(pid) for pid in re.findall(f"attempt {attempt} pid (.*) leads True", job.output)
        }

    template = psutil.Process(min(pids(0))).parent()
    until(lambda: len(template.children()) == 4, "two spare forks")
    dead, living = (child for child in template.children() if child.pid not in pids(0))
    dead.kill()
    until(lambda: not is_alive(dead), "the spare's end")
    (run.folder / "fail").touch()
    job.ends(0)
    assert len(pids(1)) == 2 and living.pid in pids(1)


@pytest.mark.parametrize(
    ("main", "sibling", "kept"),
    [
        ("import numpy\nfrom . import data\nimport psutil", "import pytest", "numpy pytest psutil"),
        ("from app.data import load\nimport psutil", "import numpy\nsetup()", "numpy"),
        ("import app.data, psutil", "from app import train\ndef load(): ...", "psutil"),
        ("from app import *\nimport psutil", "", ""),
        ("import numpy\nimport nonesuch\nimport psutil", "", "numpy"),
        ("from .data import *\nimport psutil", "def broken(:", ""),
        ("import os\nos.environ['HF_HOME'] = '.'\nimport psutil", "", ""),
    ],
)
def test_the_imports_that_come_before_any_effect(tmp_path, main, sibling, kept):
    (tmp_path / "app").mkdir()
    for name, source in ("__init__", '"""Mine."""'), ("train", main), ("data", sibling):
        (tmp_path / "app" / f"{name}.py").write_text(source)
    found = leading.imports(Program(MODULE, "app.train"), str(tmp_path))
    assert [module for module, _ in found] == kept.split()


def test_imports_are_kept_for_a_module_of_a_package_too(run):
    run.write(LIBRARY, "site-packages/library.py", prelude="")
    run.write("", "app/__init__.py", prelude="")
    run.write("import library\nprint('own module', flush=True)", "app/helpers.py", prelude="")
    run.write(RESTARTS.replace("import helpers", "from . import helpers"), "app/train.py", "")
    env = {"PYTHONPATH": str(run.folder / "site-packages")}
    job = run.launch("--max-restarts=2", "-m", "app.train", env=env).ends(0)
    assert [job.output.count(text) for text in ("imported for 1", "own module")] == [1, 6]
