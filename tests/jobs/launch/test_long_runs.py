"""What only shows after many faults, or after a rare one on several nodes."""

import pytest
from node_jobs import all_end_alike, static


@pytest.mark.slow
def test_restarts_leave_no_files_and_no_keys_behind(run):
    source = """
        import pathlib
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if not attempt:  # this attempt's store is also the one in which the launchers agree
            pathlib.Path(f"port{rank}").write_text(os.environ["MASTER_PORT"])
        dist.init_process_group("gloo")
        dist.barrier()
        if attempt in (3, 9) and rank == 0:
            store = dist.TCPStore("127.0.0.1", int(pathlib.Path("port0").read_text()))
            keys = [key for key in store.list_keys() if "adjourn/" in key]
            say("held", len(keys), len([*pathlib.Path(os.environ["ADJOURN_JOB"]).rglob("*")]))
        assert attempt == 9 or rank
        dist.barrier()
    """
    jobs = static(run, source, "--max-restarts=9", "--restart-wait=0")
    all_end_alike(jobs, 0)
    held = ([*map(int, line.split()[1:])] for line in jobs[0].lines if line.startswith("held"))
    (keys, files), late = held
    # The names are sealed, so the count includes node 1's heartbeat, which may not have begun.
    assert keys > 0 and late in ([keys, files], [keys + 1, files])


@pytest.mark.slow
def test_the_kill_of_a_rank_that_stalls_before_its_init_is_no_second_failure(run):
    source = """
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        with adjourn.process_group(backend="gloo"):
            pass
    """
    jobs = static(run, source, "--hang-timeout=2", "--close-timeout=3")
    causes = [each["cause"] for each in all_end_alike(jobs, 1)["attempts"]]
    assert [(each["kind"], each["ranks"]) for each in causes] == [("stall", [1])]


def test_the_signal_for_a_stack_reads_no_thread_that_may_be_running(run):
    source = """
        import pathlib, threading
        from adjourn._control.variables import STACK_SIGNAL
        def bystander():
            started.set()
            time.sleep(600)
        def asked():
            signal.raise_signal(STACK_SIGNAL)
        dist.init_process_group("gloo")
        started = threading.Event()
        threading.Thread(target=bystander, daemon=True).start()
        started.wait()
        asked()
        (path,) = pathlib.Path(os.environ["ADJOURN_JOB"]).glob("stack*")
        say("stacks:", " in asked" in path.read_text(), " in bystander" in path.read_text())
    """
    run.adjourn(source, ranks=1).ends(0).says("stacks: True False")
