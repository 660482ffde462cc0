"""The launcher trusts neither a pid that it is told, nor whatever arrives on its socket."""

import json
import socket
import subprocess
import sys

import pytest
from harness import BIN

from adjourn._control.channel import short_path


@pytest.fixture
def namespaces():
    command = "unshare -pf --mount-proc true"
    if subprocess.run(command, shell=True, capture_output=True).returncode:
        pytest.skip("pid namespaces need root")


def send(run, *messages):
    (path,) = run.folder.glob("jobs/*/control")
    connection = socket.socket(socket.AF_UNIX)
    with short_path(str(path)) as name:
        connection.connect(name)
    lines = (m if isinstance(m, bytes) else json.dumps(m).encode() for m in messages)
    connection.sendall(b"".join(line + b"\n" for line in lines))
    return connection


def test_stray_messages_change_nothing(run):
    job = run.adjourn(
        """
        dist.init_process_group("gloo")
        say("READY", os.getpid())
        while not os.path.exists("finish"):
            time.sleep(0.01)
        dist.barrier()
        """
    ).wait_for("READY", 2)
    pid = int(job.lines[0].split()[1])
    cause = {"kind": "exception", "ranks": [0], "message": "made up"}
    strays = [b"GET / HTTP/1.1", b"\xff", {}, [], {"type": 3}, {"type": "ForkServerReady"}]
    strays += [{"type": kind} for kind in ("hello", "exited", "started", "closed", "Hello")]
    strays += [{"type": kind, "number": 15} for kind in ("signal", "Signal")]
    strays += [{"type": "Exited", "pid": pid, "code": 1}, {"type": "Disconnected"}]
    strays += [{"type": "Hello", "rank": 0, "attempt": 0, "main_thread": 1, "stack_file": ""}]
    strays += [{"type": "Outcome", "cause": cause, "fatal": True}]
    with send(run, *strays, {"type": "status"}) as connection:
        answers = map(json.loads, connection.makefile())
        assert next(answers)["is_refused"] and next(answers)["size"] == 2  # so all have been read
    (run.folder / "finish").touch()
    assert job.ends(0).report["attempts"] == [{"cause": None}]


@pytest.mark.slow
def test_a_process_outside_the_job_is_never_taken_for_a_rank(run):
    script = (
        "echo READY; while [ ! -e fail ]; do sleep 0.01; done; [ $RANK = 0 ] && sleep 600; exit 5"
    )
    job = run.launch("--close-timeout=0.1", "--no-python", "sh", "-c", script).wait_for("READY", 2)
    source = """
        import glob, os, socket, time
        os.chdir(*glob.glob("jobs/*"))
        connection = socket.socket(socket.AF_UNIX)
        connection.connect("control")
        connection.sendall(b'{"type":"Hello","rank":0,"attempt":0,"main_thread":1,"stack_file":""}\\n')
        print(connection.makefile().readline(), flush=True)
        time.sleep(600)
    """
    stranger = run.start(sys.executable, run.write(source, "stranger.py", prelude=""))
    stranger.wait_for('"is_refused":true')
    (run.folder / "fail").touch()
    job.ends(5)
    assert stranger.process.poll() is None
    stranger.kill_all()


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("proc", ["--mount-proc", "--fork"])
def test_a_rank_in_a_pid_namespace_of_its_own(run, namespaces, proc):
    """It knows itself by a pid that, for the launcher, is a bystander's."""
    name = run.write(
        """
        import ctypes
        with adjourn.process_group(close_timeout=0.1):
            say("pid", os.getpid())
            dist.barrier()
            if rank == 0:  # with the GIL held from `touch` on, so that the launcher has to kill it
                ctypes.PyDLL(None).system(b"touch stuck; sleep 600")
            while not os.path.exists("stuck"):
                time.sleep(0.01)
            raise ValueError("bad batch")
        """
    )
    rank = f"unshare -p -f {proc} sh -c '{sys.executable} {name}; exit $?'"
    script = f"""
        sleep 600 &
        {BIN}/adjourn run --nproc-per-node=2 --no-python {rank}
        echo "status $?, bystander $!: $(cut -d' ' -f3 /proc/$!/stat)"
    """
    job = run.start("unshare", "-pf", "--mount-proc", "sh", "-c", script).ends(0)
    job.says("pid 2", "bad batch", "had to be killed", "status 1, bystander 2: S")


@pytest.mark.parametrize("command", [["run", "train.py"], ["status"], ["reap"]])
def test_another_namespaces_proc_is_refused(run, namespaces, command):
    run.write("say('ran')")
    job = run.start("unshare", "-pf", BIN / "adjourn", *command).ends(2)
    assert len(job.says("another pid namespace", "--mount-proc").lines) == 1


@pytest.mark.slow
def test_as_pid_1_the_launcher_leaves_no_zombies(run, namespaces):
    source = """
        import os, psutil, time
        while not os.path.exists("alerted"):
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                raise SystemExit(1)
            time.sleep(0.02)
        while len(psutil.Process(1).children()) > 1:  # only the keeper stays
            time.sleep(0.02)
    """
    alert = "--on-failure=sleep 0.1 & touch alerted"
    before = "unshare", "-pf", "--mount-proc"
    run.start_method = "spawn"
    name = run.write(source, prelude="")
    run.launch(alert, "--max-restarts=1", "--cold", name, ranks=1, before=before).ends(0)
