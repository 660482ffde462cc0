"""A rank is the process that it would be under torchrun, on a first attempt and after a restart."""

import gzip
import json
import os
import pty
import sys
import time

import pytest
from harness import BIN, free_port, until

PROBE = """
import sys
names = {name: type(value).__name__ for name, value in list(globals().items())}
import __main__, gc, json, logging, multiprocessing, os, pickle, resource, signal, threading, time, warnings
os.environ["SET_ABOVE_THE_IMPORTS"] = "1"
import torch, torch.distributed.nn
import library

class Config: ...

def child(queue):
    queue.put(os.path.basename(sys.modules["__mp_main__"].__file__))

if __name__ == "__main__":
    torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1).step()
    queue = multiprocessing.get_context("fork").SimpleQueue()
    process = multiprocessing.get_context("fork").Process(target=child, args=(queue,))
    process.start()
    temporary = lambda path: os.path.basename(path).startswith("tmp")  # torch 2.9 adds one
    facts = dict(
        names=names, file=__file__, spec=getattr(__spec__, "name", None), package=__package__,
        argv=sys.argv, orig_argv=sys.orig_argv[1:], path=[p for p in sys.path if not temporary(p)],
        is_main=vars(__main__) is globals(), child=queue.get(), cwd=os.getcwd(), flags=repr(sys.flags),
        pickled=type(pickle.loads(pickle.dumps(Config()))).__module__,
        gc=[gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()],
        threads=threading.active_count(), torch_threads=torch.get_num_threads(),
        handlers=[str(signal.getsignal(number)) for number in (1, 2, 3, 10, 12, 13, 15, 17, 18)],
        wakeup=signal.set_wakeup_fd(-1), mask=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        functions=[f.__qualname__ for f in (__import__, signal.signal, signal.getsignal, sys.gettrace, sys.excepthook)],
        tracing=[sys.gettrace(), sys.getprofile(), sys._getframe().f_trace],
        finders=[getattr(f, "__name__", type(f).__name__) for f in sys.meta_path],
        loaders=[type(module.__loader__).__name__ for module in (__main__, library)],
        streams=[[s.name, s.encoding, s.errors, s.write_through, s.line_buffering, s.seekable(), s.isatty(), os.get_inheritable(n), os.get_blocking(n), os.fstat(n).st_mode]
                 for n, s in enumerate([sys.stdin, sys.stdout, sys.stderr])],
        at_import=library.SEEN, filters=repr(warnings.filters), log=[logging.root.level, len(logging.root.handlers)],
        priority=[os.nice(0), os.sched_getscheduler(0), open("/proc/self/oom_score_adj").read()],
        cpus=sorted(os.sched_getaffinity(0)), umask=os.umask(0o22), files=resource.getrlimit(resource.RLIMIT_NOFILE),
        leads=os.getsid(0) == os.getpid(), environment=dict(os.environ), pid=os.getpid(),
    )
    process.join()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    json.dump(facts, open(f"{os.environ['WHO']}{attempt}", "w"))
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != attempt:
        while not os.path.exists(f"fail-{os.environ['WHO']}"):
            time.sleep(0.05)
        sys.exit(1)
"""
LIBRARY = """
    import os, sys
    SEEN = [os.environ.get("TORCHELASTIC_RESTART_COUNT"), os.getenv("SET_ABOVE_THE_IMPORTS"), repr(sys.gettrace())]
    SEEN += [stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)]
"""
OURS = (
    "ADJOURN_JOB ADJOURN_RANK ADJOURN_NCCL_DEFAULT ADJOURN_GLOO_DEFAULT GLOO_SOCKET_IFNAME".split()
)


def write_probe(run):
    run.write(PROBE, "app/probe.py", prelude="")
    run.write("", "app/__init__.py", prelude="")
    run.write(LIBRARY, "site-packages/library.py", prelude="")
    return {"PYTHONPATH": str(run.folder / "site-packages")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "console"),
    [
        (["app/probe.py"], "terminal"),
        pytest.param(["-m", "app.probe"], "file", marks=pytest.mark.extra),
    ],
)
def test_the_whole_visible_state_is_torchruns(fresh, program, console):
    env, streams, terminal = write_probe(fresh), {}, pty.openpty()
    if console == "terminal":
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal[1])
    flags = ["--max-restarts=1", f"--master-port={free_port()}", *program, "--flag"]
    (fresh.folder / "fail-theirs").touch()
    fresh.start(BIN / "torchrun", *flags, env=env | {"WHO": "theirs"}, **streams).ends(0)
    job = fresh.launch(*flags, ranks=1, env=env | {"WHO": "ours"}, **streams)
    until((fresh.folder / "ours0").exists, "the first attempt")
    (standby,) = fresh.ready_standbys(job, 1)
    (fresh.folder / "fail-ours").touch()
    job.ends(0)
    for descriptor in terminal:
        os.close(descriptor)
    for attempt in range(2):
        theirs, ours = (
            json.loads((fresh.folder / f"{who}{attempt}").read_text()) for who in ("theirs", "ours")
        )
        assert (ours["pid"] == standby.process.pid) == (attempt == 1)
        assert f"/attempt_{attempt}/0/error.json" in ours["environment"]["TORCHELASTIC_ERROR_FILE"]
        if "TORCHELASTIC_SIGNALS_TO_HANDLE" not in theirs["environment"]:  # as in torch 2.9
            del ours["environment"]["TORCHELASTIC_SIGNALS_TO_HANDLE"]
        for facts in theirs, ours:
            del facts["pid"]
            for name in "WHO", "TEST_MARK", "TORCHELASTIC_ERROR_FILE", *OURS:
                facts["environment"].pop(name, None)
        assert ours == theirs


@pytest.mark.slow
def test_a_forked_rank_has_its_own_main_module_arguments_and_handlers(run):
    env = write_probe(run)
    run.start(sys.executable, "-u", "app/probe.py", env=env | {"WHO": "new"}).ends(0)
    run.launch(
        "--start-method=forkserver", "app/probe.py", ranks=1, env=env | {"WHO": "forked"}
    ).ends(0)
    new, forked = (json.loads((run.folder / f"{who}0").read_text()) for who in ("new", "forked"))
    for facts in new, forked:
        for name in "pid", "environment", "at_import", "flags", "filters":
            del facts[name]
        del facts["gc"][1]  # what the fork server has imported is frozen
    assert forked == new


def test_the_ranks_do_not_wait_for_the_launchers_import_of_torch(fresh):
    gate = """
        import os, sys, time
        class Gate:
            def find_spec(self, name, *_):
                while name == "torch.distributed" and not os.path.exists("gone"):
                    time.sleep(0.01)
        sys.meta_path.insert(0, Gate())
        from adjourn._cli import main
        main()
    """
    script = fresh.write("import os\nprint('running')\nraise KeyError('early')", prelude="")
    flags = ["--tee=3", "--log-dir=logs", "--close-timeout=0.1"]
    job = fresh.start(
        sys.executable, fresh.write(gate, "gate.py", prelude=""), "run", *flags, script
    )
    job.wait_for("running")
    time.sleep(1)  # far longer than --close-timeout
    (fresh.folder / "gone").touch()
    job.ends(1).says("failed at train.py:3", "KeyError: 'early'")


def test_a_module_of_the_users_is_not_hidden_by_one_that_we_imported(fresh):
    for name in "psutil", "queue", "uuid":
        fresh.write("mine = True", f"{name}.py", prelude="")
    source = "import sys, psutil, queue, uuid\nassert psutil.mine and queue.mine and uuid.mine and 'torch' not in sys.modules"
    assert fresh.launch(fresh.write(source, prelude=""), ranks=1).ends(0).output == ""


def test_a_second_wrapper_around_stdout_is_flushed_after_a_failure(fresh):
    source = "out = open(1, 'w', closefd=False)\nout.write('last words')\nraise KeyError"
    fresh.launch(fresh.write(source, prelude=""), ranks=1).ends(1).says("last words")


@pytest.mark.slow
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


@pytest.mark.slow
def test_forked_ranks_have_their_own_seeds_on_every_attempt(run):
    job = run.adjourn(
        """
        import random, numpy
        say("draws", torch.rand(1).item(), numpy.random.rand(), random.random())
        dist.init_process_group("gloo")
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        """,
        "--max-restarts=1",
        "--start-method=forkserver",
    )
    draws = [line.split()[1:] for line in job.ends(0).lines if line.startswith("draws")]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [4, 4, 4]


def test_a_handlers_exception_is_never_lost_in_an_import(fresh):
    source = """
        import importlib.machinery, pathlib, random, signal
        loader = importlib.machinery.SourceFileLoader("mine", pathlib.Path(__file__))
        def alarm(*_):
            raised.append(True)
            raise TimeoutError
        def load():  # Python 3.13.0 would leave a part of this loop outside the `try`
            while not raised:
                loader.path_stats(loader.path)  # the step of an import that we watch
        signal.signal(signal.SIGALRM, alarm)
        random.seed(0)
        for _ in range(3000):
            raised = []
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-4))
                load()
            except TimeoutError:
                continue
            raise SystemExit("swallowed")
    """
    job = fresh.launch("--max-restarts=1", "--cold", fresh.write(source, prelude=""), ranks=1)
    assert job.ends(0).output == ""
