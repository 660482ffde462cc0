"""What a failed job leaves: the saves that its ranks had begun, its output, and temporary files."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import pytest
from harness import TESTS, until

SAVE = """
    def save(name, seconds):
        with open(name, "w") as file:
            time.sleep(seconds)
            file.write("whole")
"""


def saved(run):
    return sorted(path.name for path in run.folder.glob("*.pt") if path.read_text() == "whole")


@pytest.mark.slow
def test_each_kind_of_clean_up_gets_its_time(run):
    job = run.adjourn(
        SAVE
        + """
    import ctypes
    dist.init_process_group("gloo")
    log = open(f"events{rank}", "w")
    try:
        if rank == 3:
            raise OSError("of its own")
        dist.new_group([0]), open(f"ready{rank}", "w").close()
        while rank == 0 and not all(os.path.exists(f"ready{n}") for n in (1, 2, 3, 4)):
            time.sleep(0.01)
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    except OSError:
        dist.new_group([0]), open("ready3", "w").close()
        time.sleep(20)
        save("own handler.pt", 0)
    except adjourn.PeerFailed:
        if rank == 1:
            save("longer than thirty seconds.pt", 36)
        if rank == 4:
            ctypes.PyDLL(None).sleep(600)  # with the GIL, and with an idle log
    if rank == 2:
        save("after the handler.pt", 4)
    """,
        ranks=5,
    )
    job.ends(137).says("rank 4 did not stop in 3", "--close-timeout sets this time")
    job.never_says("It was writing")
    assert saved(run) == ["after the handler.pt", "longer than thirty seconds.pt", "own handler.pt"]


@pytest.mark.slow
def test_a_retry_waits_for_a_peers_save(run):
    source = (
        SAVE
        + """
    for attempt in adjourn.attempts(2):
        with attempt as group:
            try:
                dist.barrier()
                if group.attempt == 0:
                    assert rank == 0, "a passing fault"
                    time.sleep(600)
            except adjourn.PeerFailed:
                save("last.pt", 16)
                raise
    """
    )
    for job in run.by_hand(source):
        job.ends(0)
    assert saved(run) == ["last.pt"]


@pytest.mark.parametrize("wait", ["time.sleep(600)", "ctypes.PyDLL(None).sleep(600)"])
def test_a_chosen_close_timeout_is_kept_and_the_file_is_named(run, wait):
    job = run.adjourn(
        f"""
        import ctypes
        dist.init_process_group("gloo")
        try:
            dist.barrier()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)
        finally:
            with open("last.pt", "w"):
                {wait}
        """,
        "--close-timeout=2",
    )
    job.ends(137).says("It was writing", f"{run.folder}/last.pt", "--close-timeout sets this time")


@pytest.mark.slow
def test_a_rank_that_has_left_early_finishes_its_save(run):
    job = run.adjourn(
        SAVE
        + """
    dist.init_process_group("gloo")
    kept = dist.group.WORLD
    if rank == 1:
        dist.barrier()
    with open("opened before.pt", "w") as file:
        dist.destroy_process_group()
        while not os.path.exists("failed"):
            time.sleep(0.01)
        time.sleep(1.5)
        file.write("whole")
    """
    )
    job.wait_for("while others still needed it")
    (run.folder / "failed").touch()
    assert job.ends(1).cause["ranks"] == [0]
    assert saved(run) == ["opened before.pt"]


@pytest.mark.slow
def test_a_script_that_does_not_know_us_gets_a_runtime_error_only_in_a_collective(run):
    source = """
        import os, signal, time, torch.distributed as dist
        dist.init_process_group("gloo")
        rank, pair = dist.get_rank(), dist.new_group([0, 1])
        try:
            dist.barrier()
            open(f"ready{rank}", "w").close()
            while rank == 2 and not (os.path.exists("ready0") and os.path.exists("ready1")):
                time.sleep(0.01)
            if rank == 2:
                time.sleep(0.5)
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier(pair) if rank == 0 else time.sleep(600)
        except BaseException as error:
            print(rank, isinstance(error, RuntimeError), isinstance(error, Exception), error, flush=True)
            raise
    """
    job = run.launch(run.write(source, prelude=""), ranks=3).ends(137)
    job.says("0 True True", "1 False False rank 2")


@pytest.mark.slow
def test_a_script_that_imports_us_can_catch_a_peers_failure_anywhere(run):
    source = "import adjourn\n" + (TESTS / "cases" / "peer_failure_swallowed.py").read_text()
    job = run.launch("--close-timeout=2", run.write(source, prelude=""))
    job.ends(137).says("BLACKLISTED", "PeerFailed")


@pytest.mark.slow
def test_a_signal_is_judged_by_the_rank_where_the_kernel_shows_no_handlers(run):
    launcher = run.write(
        """
        import sys
        from adjourn._cli import main
        from adjourn._os.processes import Process
        Process.catches = lambda self, number: None
        sys.exit(main(sys.argv[1:]))
        """,
        "as_on_gvisor.py",
        prelude="",
    )
    script = run.write(
        """
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(say("handler ran")))
        try:
            say("READY")
            time.sleep(600)
        finally:
            say("finally", rank)
        """
    )
    flags = ["--start-method=forkserver", "--nproc-per-node=2"]
    job = run.start(sys.executable, launcher, "run", *flags, script).wait_for("READY", 2)
    job.send(signal.SIGTERM).ends(143).says("handler ran", "finally 0", "finally 1")


@pytest.mark.slow
def test_shared_memory_is_removed_after_a_failure(run):
    script = shutil.copy(TESTS / "cases" / "shared_memory_left.py", run.folder)
    with tempfile.TemporaryDirectory() as temporary:  # short enough for a socket's path
        job = run.launch(script, env={"TMPDIR": temporary}).ends(1).says("ValueError")
        assert [name for name in os.listdir(temporary) if name.startswith("torch-shm")] == []
    ours = json.loads(f"[{','.join(line for line in job.lines if line.startswith('['))}]")
    assert len(ours) == 2 and all(len(pids) == 3 for pids in ours), job.output
    prefixes = tuple(f"torch_{pid}_" for pids in ours for pid in pids)
    assert [name for name in os.listdir("/dev/shm") if name.startswith(prefixes)] == []


@pytest.mark.slow
def test_a_failed_rank_removes_what_its_destructors_would(run):
    run.adjourn(
        """
        import tempfile
        class Scratch:
            def __del__(self):
                os.rmdir("tmp/scratch")
        def main():
            os.makedirs("tmp/scratch")
            kept = Scratch(), tempfile.NamedTemporaryFile(dir="tmp"), tempfile.TemporaryDirectory(dir="tmp")
            raise ValueError("bad batch")
        main()
        """,
        ranks=1,
    ).ends(1)
    assert os.listdir(run.folder / "tmp") == []


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_slow_reader_loses_no_line(run, is_blocking):
    reader, writer = os.pipe()
    os.set_blocking(writer, is_blocking)
    source = "for line in range(20000): print(line, 'x' * 60)\nopen(f'done{rank}', 'w')"
    job = run.adjourn(source, "--tee=1", stdout=writer, stderr=subprocess.DEVNULL)
    os.close(writer)
    until(lambda: len(list(run.folder.glob("done*"))) == 2, "the ranks' end")
    time.sleep(12 if is_blocking else 2)
    with open(reader) as lines:
        assert sum(line.endswith("x" * 60 + "\n") for line in lines) == 40000
    job.ends(0)
