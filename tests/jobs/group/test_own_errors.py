"""No error in one of our threads is lost, and the debug log."""

import os
import re

import pytest


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("watchdog.Watchdog._measure_wait", "the watchdog"),
        ("watchdog.Watchdog._read", "the reader of the store"),
    ],
)
def test_the_job_goes_on_without_a_thread_and_says_so_once(run, target, name):
    job = run.adjourn(
        f"""
        import adjourn._group.guard
        adjourn._group.{target} = lambda *_: 1 / 0
        for _ in range(2):
            with adjourn.process_group():
                time.sleep(1)
                dist.barrier()
        """,
        ranks=1,
    )
    assert (
        len(job.ends(0).says(f"internal error in {name} (ZeroDivisionError", "ADJOURN_DEBUG").lines)
        == 1
    )


@pytest.mark.slow
def test_the_debug_log_follows_a_failure_and_changes_nothing_else(run):
    job = run.adjourn(
        """
        import logging.config, threading
        logging.config.dictConfig({"version": 1, "root": {"level": "DEBUG"}})
        logging.basicConfig()
        os.chdir("/")
        try:
            with adjourn.process_group():
                dist.barrier()
                assert rank == 0, "bad \\x1b batch"
                time.sleep(600)
        finally:
            say("threads", threading.active_count())
        """,
        env={"ADJOURN_DEBUG": "debug.log"},
    )
    assert job.ends(1).output.count("threads 1") == 2 and "OutcomeKnown" not in job.output
    text = (run.folder / "debug.log").read_text()
    for pattern in (
        r"rank 0 \w+: OutcomeKnown.*ARM_DEADLINE",
        r"rank 1 .*CLOSED",
        r"rank - .*Exited",
    ):
        assert re.search(pattern, text), text
    assert "\x1b" not in text


@pytest.mark.slow
def test_a_debug_log_that_cannot_be_written_costs_one_line(fresh):
    name = fresh.write("pass", prelude="")
    job = fresh.launch(name, env={"ADJOURN_DEBUG": "no/such/folder"}).ends(0)
    assert len(job.says("warning: ADJOURN_DEBUG names no/such/folder").lines) == 1


NO_THREADS = """
    import resource, threading, psutil
    def run_out_of_threads():
        size = psutil.Process().memory_info().vms
        resource.setrlimit(resource.RLIMIT_AS, (size + (200 << 20), resource.RLIM_INFINITY))
        # No stack of this size fits, so a thread that ends makes no room for another.
        threading.stack_size(1 << 30)
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
"""


@pytest.mark.slow
def test_a_rank_that_cannot_start_a_thread_still_fails_in_order(run):
    source = """
    with adjourn.process_group() as group:
        group.on_close(lambda: say("hook", rank))
        dist.barrier()
        run_out_of_threads() if rank == 1 else dist.barrier()
    """
    job = run.adjourn(NO_THREADS + source, env={"MALLOC_ARENA_MAX": "1"}).ends(1)
    job.says("can't start new thread", "hook 0", "hook 1").never_says("did not stop")
    assert job.cause["ranks"] == [1]


@pytest.mark.slow
def test_a_rank_that_cannot_start_a_thread_still_has_its_deadline(run):
    source = """
    with adjourn.process_group(close_timeout=1) as group:
        group.on_close(lambda: time.sleep(600))
        group.on_close(lambda: time.sleep(600))
        run_out_of_threads()
    """
    job = run.python(NO_THREADS + source, env={"MALLOC_ARENA_MAX": "1"}).ends(1)
    job.says("can't start new thread", "did not finish closing")


@pytest.mark.slow
def test_a_full_stderr_does_not_hold_up_the_deadline(run):
    reader, writer = os.pipe()
    source = """
        import fcntl
        os.write(2, b"x" * fcntl.fcntl(2, fcntl.F_GETPIPE_SZ))
        with adjourn.process_group(close_timeout=1) as group:
            group.on_close(lambda: say("hook"))
            raise ValueError("bad batch")
    """
    with open(reader), open(writer):
        run.python(source, stderr=writer, env={"TORCH_CPP_LOG_LEVEL": "ERROR"}).ends(1).says("hook")


@pytest.mark.slow
def test_the_deadline_is_armed_before_the_block_is_entered(run):
    waiting, failing = run.by_hand(
        """
        for attempt in adjourn.attempts(1, close_timeout=1):
            if rank == 0:
                open("waiting", "w").close()
                time.sleep(600)
            with attempt:
                while not os.path.exists("waiting"):
                    time.sleep(0.01)
                raise ValueError("bad batch")
        """
    )
    failing.ends(1).says("bad batch")
    waiting.ends(1).says("rank 0 did not stop (at train.py:5)")
