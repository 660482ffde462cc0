"""Standbys: what they run ahead, what they keep to themselves, and what happens without them."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from harness import free_port, is_alive, until
from standby_jobs import HEAD, TAIL, fail, paused_at, pids, start


def test_a_standby_runs_the_imports_once_in_silence_and_becomes_the_rank(fresh):
    library = """
        print(f"imported for rank {os.environ['RANK']} of attempt {ATTEMPT}")
        copy = os.dup(2)
        os.write(copy, f"native warning {ATTEMPT}\\n".encode())
    """
    fresh.write(
        "import library\nos.environ['A'] = '1'\nos.mkdir(f'run{os.getpid()}')", "helpers.py", HEAD
    )
    source = (
        "import helpers\nos.write(helpers.library.copy, f'through the copy {ATTEMPT}\\n'.encode())"
    )
    job = start(fresh, source, library=library, ranks=2)
    standbys = fresh.ready_standbys(job, 2)
    job.never_says("attempt 1", "warning 1")
    assert len(list(fresh.folder.glob("run*"))) == 2
    fresh.command("status").ends(0).says("standbys for ranks 0-1: ready, paused at helpers.py:4")
    (listed,) = json.loads(fresh.command("status", "--json").ends(0).output)["jobs"]
    assert {row["pid"] for row in listed["processes"] if row["standby"]} == pids(standbys)
    shown = json.loads(fresh.command("status", job.process.pid, "--json").ends(0).output)
    assert {row["pid"] for row in shown["standbys"]} == pids(standbys)
    assert fail(fresh, job) == pids(standbys)
    texts = "rank 1 of attempt 1", "native warning 1", "through the copy 1"
    assert [job.output.count(text) for text in texts] == [1, 2, 2]
    job.says("rank 1 of attempt 1", "native warning 1")
    assert job.output.index("restarting") < job.output.index("native warning 1")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("form", ["module", "console script"])
def test_an_installed_program_is_the_users_code(fresh, form):
    main = HEAD + "def main():\n    import library\n" + textwrap.indent(TAIL.lstrip(), "    ")
    fresh.write("print('imported for attempt', ATTEMPT)", "site-packages/library.py", HEAD)
    fresh.write("import json", "site-packages/app/__init__.py", "")
    fresh.write("if __name__ == '__main__':\n    main()", "site-packages/app/train.py", main)
    fresh.write(
        "import sys\nfrom app.train import main\nsys.exit(main())",
        "bin/app",
        f"#!{sys.executable}\n",
    )
    (fresh.folder / "bin/app").chmod(0o755)
    program = ["-m", "app.train"] if form == "module" else ["--no-python", "bin/app"]
    env = {"PYTHONPATH": str(fresh.folder / "site-packages")}
    job = fresh.launch("--max-restarts=1", *program, ranks=1, env=env)
    (standby,) = fresh.ready_standbys(job, 1)
    assert standby.location == "train.py:4" and fail(fresh, job) == pids([standby])
    job.says("imported for attempt 1")


def test_held_output_goes_to_the_next_attempts_log_file(fresh):
    flags = "--log-dir=logs", "--tee=1", "--redirects=2"
    library = "print('out', ATTEMPT); print('err', ATTEMPT, file=sys.stderr)"
    job = start(fresh, "import library", *flags, library=library)
    standbys = fresh.ready_standbys(job, 1)
    assert [path.name for path in fresh.folder.glob("logs/*/*")] == ["attempt_0"]
    assert fail(fresh, job) == pids(standbys)
    job.says("[default0]:out 1\n[default0]:attempt 1").never_says("err 1")
    assert next(fresh.folder.glob("logs/*/attempt_1/0/stderr.log")).read_text() == "err 1\n"


@pytest.mark.slow
def test_repeated_imports_are_named_once_with_the_line_and_the_seconds(fresh):
    job = start(fresh, "print('starting')\nimport library", library="time.sleep(1.5)", ranks=2)
    job.wait_for("restarts will repeat").wait_for("standbys pause at train.py:2")
    fail(fresh, job)
    (seconds,) = re.findall(r"restarts will repeat ([\d.]+) s of imports \(library\)", job.output)
    assert float(seconds) >= 1.3


@pytest.mark.slow
def test_code_that_an_import_evaluates_is_counted_with_that_import(fresh):
    """As `namedtuple` does while torch is imported. A standby has that behind it."""
    early = "exec('import time; time.sleep(1)', {'__name__': 'generated'})"
    fresh.write(early, "site-packages/early.py", prelude="")
    source = "import early\nprint('starting')\nimport library"
    job = start(fresh, source, library="time.sleep(1)").wait_for("standbys pause at train.py:3")
    fail(fresh, job)
    job.says("s of imports (library)")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("later", "early"),
    [
        ("os.environ['UNRELATED'] = '1'", True),
        pytest.param(
            "os.environ['TORCH_COMPILE_' + 'DISABLE'.upper()] = '1'", False, marks=pytest.mark.extra
        ),
        pytest.param(
            "if ATTEMPT == '1': os.environ['TORCH_COMPILE_DISABLE'] = '1'",
            False,
            marks=pytest.mark.extra,
        ),
    ],
)
def test_the_compiler_is_imported_early_only_where_the_script_cannot_tell(fresh, later, early):
    source = f"""
        import torch
        print("early:", "torch._dynamo" in sys.modules)
        {later}
        torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
        print("disabled:", ATTEMPT, torch._dynamo.config.disable)
    """
    job = start(fresh, source)
    if not early:
        job.wait_for("restarts will repeat")
    standbys = fresh.ready_standbys(job, 1)
    assert fail(fresh, job) == pids(standbys)
    job.says(f"early: {early}\ndisabled: 1 {not early}")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("path", ["helpers.py", "site-packages/library.py", "optional.py"])
def test_a_restart_runs_the_code_that_is_on_disk(fresh, path):
    fresh.write("", "helpers.py", "")
    source = "import helpers, library\ntry:\n    import optional\nexcept ImportError:\n    pass"
    job = start(fresh, source, library="")
    standbys = fresh.ready_standbys(job, 1)
    fresh.write("print('the new code')", path, "")
    assert fail(fresh, job).isdisjoint(pids(standbys))
    job.says("the new code")
    assert job.output.count("helpers.py changed since") == (path == "helpers.py")


@pytest.mark.slow
def test_a_touched_script_and_a_new_checkpoint_are_no_change(fresh):
    job = start(fresh)
    standbys = fresh.ready_standbys(job, 1)
    for name in "train.py", "checkpoint.pth":
        (fresh.folder / name).touch()
    assert fail(fresh, job) == pids(standbys) and "changed" not in job.output


@pytest.mark.slow
def test_a_traceback_quotes_a_module_as_it_ran(fresh):
    module = (
        "def step():\n    open(__file__, 'w').write('other = 1\\n' * 9)\n    raise KeyError('café')"
    )
    (fresh.folder / "helpers.py").write_bytes(
        b"\xef\xbb\xbf" + module.replace("\n", "\r\n").encode()
    )
    job = fresh.launch(fresh.write("import helpers; helpers.step()", prelude=""), ranks=1)
    job.ends(1).says("helpers.py:3", "    raise KeyError('café')").never_says("other = 1")
    (fresh.folder / "helpers.py").write_text(module)
    fresh.start(sys.executable, "train.py").ends(1).says("other = 1")  # as Python itself quotes it


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "reason"),
    [
        (
            "assert ATTEMPT == '0' or os.path.exists('fail'), 'port in use'",
            "AssertionError: port in use",
        ),
        pytest.param(
            "if not os.path.exists('fail'): sys.settrace(None)",
            "tracing was switched off",
            marks=pytest.mark.extra,
        ),
        pytest.param(
            "import torch.distributed as d; d.init_process_group('gloo')",
            "opens a process group",
            marks=pytest.mark.extra,
        ),
        (
            "import torch.distributed as d; kept = d.TCPStore('127.0.0.1', int(os.environ['MASTER_PORT']))",
            "store",
        ),
    ],
)
def test_an_import_that_a_standby_cannot_make(fresh, library, reason):
    source = "try:\n    import library\nexcept Exception:\n    open('handled', 'w')"
    job = start(fresh, source, library=library).wait_for("there are no standbys").says(reason)
    until(lambda: len(job.processes()) == 3, "only the launcher, the keeper and the rank")
    assert len(fail(fresh, job)) == 1 and not (fresh.folder / "handled").exists()


@pytest.mark.slow
def test_a_standby_reads_no_input(fresh):
    library = """
        if ATTEMPT == "1":
            print("read", sys.stdin.readline())
    """
    job = start(
        fresh,
        "import library",
        library=library,
        tail="\nprint('read', input())" + TAIL,
        stdin=subprocess.PIPE,
    )
    pid = until(lambda: fresh.standbys(job), "the standby")[0].process.pid
    in_read = re.compile("(0|63) 0x0 ")  # the call's number on x86-64 or Arm, and the descriptor
    until(lambda: in_read.match(Path(f"/proc/{pid}/syscall").read_text()), "the standby's read")
    job.process.stdin.write(b"first\n")
    job.process.stdin.flush()
    job.wait_for("read first")
    job.process.stdin.write(b"second\nthird\n")
    job.process.stdin.close()
    fail(fresh, job)
    job.says("read second", "read third")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("way", ["launcher killed", "success", "SIGINT", "keeper killed"])
def test_no_standby_outlives_the_job_or_runs_exit_hooks(fresh, way):
    source = """
        import adjourn, atexit, tempfile
        if ATTEMPT == "1" and not os.path.exists("fail"):
            atexit.register(open, "hook", "w")
            folder = tempfile.TemporaryDirectory(dir=".", prefix="scratch")
            if os.fork() == 0:
                os.setsid(); os.fork() or time.sleep(600); os._exit(0)
        adjourn.standby()
    """
    tail = "\nwhile not os.path.exists('fail'): time.sleep(0.02)"
    flags = ["--keep-children"] if way == "success" else []
    job = start(fresh, source, *flags, tail=tail)
    paused_at(fresh, job, "train.py:8")
    assert list(fresh.folder.glob("scratch*"))
    if way == "keeper killed":
        psutil.Process(job.process.pid).children()[0].kill()
        job.wait_for("restarting")
    if way in ("success", "keeper killed"):
        fail(fresh, job)
    else:
        job.send(signal.SIGINT if way == "SIGINT" else signal.SIGKILL).ends(
            130 if way == "SIGINT" else -9
        )
    assert not [*fresh.folder.glob("scratch*"), *fresh.folder.glob("hook")]


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--cold", "--max-restarts=0"])
def test_no_standbys_unless_they_are_wanted(fresh, flag):
    job = start(fresh, "time.sleep(5)", flag).wait_for("attempt 0")
    assert len(job.processes()) == 3 and not fresh.standbys(job)
    fail(fresh, job, 0 if flag == "--cold" else 1)


@pytest.mark.slow
def test_standbys_on_two_nodes_know_the_next_port_and_follow_a_retry(fresh):
    source = """
        PORT = os.environ["MASTER_PORT"]
        import adjourn
        for attempt in adjourn.attempts(2):
            with attempt as group:
                assert group.attempt > 0
        print("attempt number", group.attempt, PORT == os.environ["MASTER_PORT"])
    """
    flags = ["--nnodes=2", f"--master-port={free_port()}"]
    jobs = [start(fresh, source, *flags, f"--node-rank={node}") for node in range(2)]
    standbys = [fresh.ready_standbys(job.wait_for("attempt 0"), 1) for job in jobs]
    for job, own in zip(jobs, standbys, strict=True):
        assert fail(fresh, job) == pids(own)
        job.says("attempt number 2 True")


@pytest.mark.slow
def test_standbys_for_another_world_size_are_not_used(fresh):
    flags = ["--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    flags.append("--rdzv-conf=last_call_timeout=1,keep_alive_interval=1")
    source = (
        "SIZE = os.environ['WORLD_SIZE']\nprint('size', SIZE)\nwhile SIZE == '1': time.sleep(0.02)"
    )
    first = start(fresh, source, *flags, tail="")
    (standby,) = fresh.ready_standbys(first, 1)
    start(fresh, source, *flags, tail="").ends(0)
    first.ends(0).says("size 2")
    assert not standby.process.is_alive()


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("when", ["later", "from the start"])
def test_standbys_give_way_when_memory_is_short(cgroup, fresh, when):
    (cgroup / "memory.limit_in_bytes").write_text(f"{1400 if when == 'later' else 700}M")
    before = ["sh", "-c", f'echo $$ > {cgroup}/cgroup.procs && exec "$@"', "sh"]
    job = start(fresh, "import library", library="weights = b'x' * (300 << 20)", before=before)
    if when == "later":
        (standby,) = fresh.ready_standbys(job, 1)
        assert Path(f"/proc/{standby.process.pid}/oom_score_adj").read_text() == "1000\n"
        (cgroup / "memory.limit_in_bytes").write_text("1000M")
    job.wait_for("too little memory")
    assert len(job.processes()) == 3
    assert len(fail(fresh, job)) == 1 and job.cause["kind"] == "exception"


@pytest.mark.slow
def test_a_standby_gives_way_to_busy_ranks_and_still_gets_ready(fresh):
    library = "while ATTEMPT == '1' and not has_appeared('enough'): pass"
    tail = TAIL.replace("time.sleep(0.02)", "pass")
    before = ["taskset", "-c", min(os.sched_getaffinity(0))]
    job = start(fresh, "import library", library=library, tail=tail, before=before)
    process = psutil.Process(until(lambda: fresh.standbys(job), "the standby")[0].process.pid)
    until(lambda: process.status() == psutil.STATUS_STOPPED, "it to be stopped")
    (fresh.folder / "enough").touch()
    fresh.ready_standbys(job, 1)
    assert is_alive(process) and fail(fresh, job) == {process.pid}
