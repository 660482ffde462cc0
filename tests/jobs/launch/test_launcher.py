"""`adjourn run`: causes, exit statuses, and what is left afterwards."""

import os
import signal

import psutil
import pytest
from harness import until

CHILDREN = """
    import subprocess
    stubborn = "import signal, time; signal.signal(15, lambda *_: print('asked', flush=True)); print(flush=True); time.sleep(600)"
    dist.init_process_group("gloo")
    subprocess.Popen(["sh", "-c", "sleep 600 &"], start_new_session=True)
    if rank == 0:
        child = subprocess.Popen([sys.executable, "-c", stubborn], start_new_session=True, stdout=open("asked", "w"))
        while not os.path.getsize("asked"):
            time.sleep(0.01)
    dist.barrier()
    say("READY", os.getpid())
    try:
        while not os.path.exists("finish"):
            time.sleep(0.01)
    finally:
        say("finally", rank)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "status"),
    [
        ("success", 0),
        ("SIGINT", 130),
        ("SIGTERM", 143),
        ("SIGHUP", 129),
        ("rank", 137),
        ("group", -9),
    ],
)
def test_nothing_outlives_the_job(run, way, status):
    job = run.adjourn(CHILDREN).wait_for("READY", 2)
    if way == "success":
        (run.folder / "finish").touch()
    elif way == "rank":
        pid = int(job.lines[0].split()[1])
        next(process for process in job.processes() if process.pid == pid).kill()
    elif way == "group":
        os.killpg(job.process.pid, signal.SIGKILL)
    else:
        job.send(signal.Signals[way])
    job.ends(status)
    assert "asked" in (run.folder / "asked").read_text()
    assert list((run.folder / "jobs").iterdir()) == []
    if way.startswith("SIG"):
        job.says("finally 0", "finally 1")
        assert len([line for line in job.lines if not line.startswith(("READY", "finally"))]) == 1
        assert (job.report["outcome"], job.cause["kind"]) == ("interrupted", "interrupt")


def test_children_can_be_kept(run):
    job = run.adjourn(
        "import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)",
        "--keep-children",
        ranks=1,
    )
    assert job.process.wait(60) == 0
    assert [process.name() for process in job.processes()] == ["sleep"]
    job.kill_all()


def test_a_second_ctrl_c_kills_at_once(run):
    job = run.adjourn(
        """
        signal.signal(signal.SIGINT, lambda *_: say("ignoring it"))
        say("READY")
        time.sleep(600)
        """,
        "--shutdown-timeout=600",
    )
    job.wait_for("READY", 2).send(signal.SIGINT).wait_for("ignoring it", 2).send(
        signal.SIGINT
    ).ends(130)


def test_a_handler_gets_the_signal_and_then_the_timeout(run):
    job = run.adjourn(
        """
        signal.signal(signal.SIGUSR2, lambda *_: (time.sleep(0.2), say("saved", rank)))
        dist.init_process_group("gloo")
        say("READY")
        time.sleep(600)
        """,
        "--signals-to-handle=SIGTERM,SIGUSR2",
        "--shutdown_timeout=2",
        "--max-restarts=3",
    )
    job.wait_for("READY", 2).send(signal.SIGUSR2).ends(128 + signal.SIGUSR2)
    job.says("saved 0", "saved 1", "had to be killed").never_says("restarting")


@pytest.mark.ci_runs(2)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "kind", "text"),
    [
        ("sys.exit(7)", 7, "exit", "exited with status 7 at train.py:4"),
        ("os._exit(9)", 9, "exit", "exited with status 9"),
        ("sys.exit('no data')", 1, "exit", "no data"),
        ("import ctypes; ctypes.string_at(0)", 139, "signal", "SIGSEGV at train.py:4"),
        ("sys.exit(0)", 1, "left", "while others still needed it"),
    ],
)
@pytest.mark.parametrize("when", ["before init", "after init"])
def test_the_first_cause_and_its_status(run, when, fault, status, kind, text):
    job = run.adjourn(
        f"""
        def fault():
            if rank == 1:
                time.sleep(0.3); {fault}
        try:
            {"fault()" if when == "before init" else "pass"}
            dist.init_process_group("gloo")
            fault()
            dist.all_reduce(torch.ones(1))
        finally:
            say("finally", rank)
        """,
        ranks=3,
    )
    job.ends(status).says(text, "finally 0", "finally 2").never_says("Traceback", "did not stop")
    assert (job.cause["kind"], job.cause["ranks"]) == (kind, [1])
    assert (job.report["outcome"], job.report["exit_code"]) == ("failed", status)


def test_a_failure_that_comes_just_after_the_script_has_ended(run):
    source = """
        def slow_getpid(getpid=os.getpid):  # the first call that adjourn makes after the script
            os.getpid = getpid
            open("over", "w").close()
            adjourn._group.launcher_client.find().ended.wait(60)
            return getpid()
        if rank == 1:
            os.getpid = slow_getpid
        else:
            while not os.path.exists("over"):
                time.sleep(0.01)
            raise ValueError("bad config")
    """
    assert run.adjourn(source).ends(1).output.count("Traceback") == 1


def test_the_same_error_on_every_rank_is_told_once(run):
    job = run.adjourn("raise ValueError('bad config')", "--max-restarts=2", ranks=4).ends(1)
    assert (job.output.count("Traceback"), len(job.report["attempts"])) == (1, 3)
    assert job.output.count("ValueError: bad config, as before") == 2
    job.says("restarting (1 of 2)", "restarting (2 of 2)")


@pytest.mark.slow
def test_a_swallowed_failure_is_still_a_failure(run):
    job = run.adjourn(
        """
        dist.init_process_group("gloo")
        if rank == 1:
            while not os.path.exists("trying"): time.sleep(0.01)
            raise ValueError("bad batch")
        while True:
            try:
                os.makedirs("trying", exist_ok=True); time.sleep(600)
            except BaseException:
                pass
        """,
        "--close-timeout=1",
    )
    job.ends(1).says("adjourn: rank 0 did not stop", "in time, so its process is ended")
    assert job.cause["ranks"] == [1]


@pytest.mark.slow
def test_an_abort_inside_a_gloo_collective_is_not_put_down_to_sizes(run):
    source = """
        import threading; dist.init_process_group("gloo")
        threading.Timer(0.3, os.abort).start() if rank else time.sleep(60)
        dist.barrier()
    """
    run.adjourn(source).ends(134).says("SIGABRT at train.py:4").never_says("Likely cause")


@pytest.mark.slow
def test_a_script_that_handles_its_own_errors_is_left_alone(run):
    job = run.adjourn(
        """
        for attempt in range(3):
            dist.init_process_group("gloo")
            try:
                if attempt < 2 and rank == 1:
                    raise ValueError("bad batch")
                dist.all_reduce(torch.ones(1))
            except (ValueError, RuntimeError):
                continue
            finally:
                dist.destroy_process_group()
            say("finished on", attempt)
        """
    )
    assert job.ends(0).lines == ["finished on 2"] * 2


@pytest.mark.slow
def test_destroy_does_not_wait_for_peers_and_other_worlds_are_not_guarded(run):
    run.adjourn(
        """
        from torch.distributed.device_mesh import init_device_mesh
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()
        for phase in range(2):
            init_device_mesh("cpu", (2,))
            dist.barrier()  # gloo's init fails if a peer has closed its group before that returns
            while rank == 0 and not os.path.exists(f"left{phase}"):
                time.sleep(0.01)
            dist.destroy_process_group()
            open(f"left{phase}", "w").close()
            time.sleep(0.5 * (rank == 0))
        """
    ).ends(0).never_says("adjourn:")


@pytest.mark.slow
def test_survivors_of_a_failure_get_no_sigterm(run):
    run.adjourn(
        """
        signal.signal(signal.SIGTERM, lambda *_: say("handler"))
        dist.init_process_group("gloo")
        if rank == 1:
            raise ValueError("bad batch")
        while True:
            pass
        """
    ).ends(1).never_says("handler", "did not stop")


@pytest.mark.slow
def test_two_jobs_share_a_machine_and_listen_on_loopback_only(run):
    source = """
        dist.init_process_group("gloo")
        say("READY")
        while not os.path.exists("finish"):
            time.sleep(0.01)
    """
    name = run.write(source)
    jobs = [run.launch(name), run.launch(name)]
    for job in jobs:
        job.wait_for("READY", 2)
        sockets = [s for process in job.processes() for s in process.net_connections("inet")]
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    (run.folder / "finish").touch()
    for job in jobs:
        job.ends(0)


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("victim", ["keeper", "fork server"])
def test_the_death_of_one_of_our_own_processes(run, victim):
    run.start_method = "forkserver"
    job = run.adjourn(
        """
        import subprocess
        dist.init_process_group("gloo")
        subprocess.Popen(["sh", "-c", "sleep 600 &"], start_new_session=True)
        say("READY")
        while os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            assert not os.path.exists("fail")
            time.sleep(0.01)
        """,
        "--max-restarts=1",
    ).wait_for("READY", 2)
    (keeper,) = psutil.Process(job.process.pid).children()
    server = next(child for child in keeper.children() if child.children())
    {"keeper": keeper, "fork server": server}[victim].kill()
    if victim == "fork server":  # the ranks run on, until they fail for a reason of their own
        until(lambda: not server.is_running(), "the fork server's end")
        (run.folder / "fail").touch()
    job.ends(0)
    assert job.cause["kind"] == {"keeper": "lost", "fork server": "exception"}[victim]


@pytest.mark.slow
def test_a_child_that_the_launcher_inherited_is_never_signalled(run):
    before = ["sh", "-c", 'sleep 600 & exec "$@"', "sh"]
    job = run.adjourn("raise ValueError", before=before)
    assert job.process.wait(60) == 1
    assert [process.name() for process in job.processes()] == ["sleep"]
    job.kill_all()


@pytest.mark.slow
def test_a_destroy_from_an_exit_hook_adds_nothing_to_the_failure_message(run):
    job = run.adjourn(
        """
        import atexit
        dist.init_process_group("gloo")
        atexit.register(dist.destroy_process_group)
        assert rank == 0, "bad batch"
        dist.barrier()
        """
    )
    assert job.ends(1).output.count("Traceback") == 1


@pytest.mark.slow
def test_a_signal_handler_that_raises_during_the_report_does_not_lose_the_cause(run):
    job = run.adjourn(
        """
        def preempted(*_):
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            raise BaseException
        class Slow(Exception):
            def __str__(self):
                signal.raise_signal(signal.SIGUSR2)
                return "bad batch"
        signal.signal(signal.SIGUSR2, preempted)
        raise Slow
        """,
        ranks=1,
    )
    assert job.ends(1).cause["message"] == "Slow: bad batch"
