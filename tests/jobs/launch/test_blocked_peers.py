"""Nothing that a rank or the console does blocks the launcher's loop."""

import fcntl
import os
import signal
import socket
import sys

import pytest
from harness import until
from standby_jobs import paused_at, pids, start

from adjourn._control import messages, variables
from adjourn._control.channel import BufferedChannel, Channel


def test_messages_for_a_peer_that_reads_nothing_wait_and_keep_their_order():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sender, receiver = BufferedChannel(ours, None), Channel(theirs, messages.ToRank)
        theirs.settimeout(60)
        for number in range(5000):
            sender.send(messages.RankStatusRequest(number, False))
        assert not sender.has_room()
        numbers = (message.number for message in receiver)
        assert [next(numbers) for _ in range(5000)] == list(range(5000))


def test_a_stopped_rank_is_ended_however_often_the_status_was_asked_for(run):
    job = run.adjourn("os.kill(os.getpid(), signal.SIGSTOP)", "--close-timeout=1", ranks=1)
    until(lambda: any(each.status() == "stopped" for each in job.processes()), "the rank to stop")
    (record,) = (run.folder / "jobs").glob("*/job.json")
    channel = Channel.connect(variables.socket_path(str(record.parent)), messages.StatusReply)
    with channel.socket:
        channel.socket.settimeout(60)
        for _ in range(400):  # 278 questions fill a rank's socket
            channel.send(messages.StatusRequest())
        answers = iter(channel)
        assert all(next(answers).size == 1 for _ in range(400))
    job.send(signal.SIGTERM).ends(143)


@pytest.mark.slow
def test_a_job_restarts_while_nobody_reads_its_console(fresh):
    reader, writer = os.pipe()
    tail = """
open(f"attempt{ATTEMPT}-{os.getpid()}", "w")
while ATTEMPT == "0": assert not os.path.exists("fail"); time.sleep(0.02)
"""
    library = "ATTEMPT == '1' and print('held output')"
    job = start(fresh, "import library", library=library, tail=tail, stdout=writer, stderr=writer)
    (pid,) = pids(paused_at(fresh, job, "train.py:3"))
    os.write(writer, b"\n")
    os.read(reader, 1 << 20)
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    os.close(writer)
    (fresh.folder / "fail").touch()
    until((fresh.folder / f"attempt1-{pid}").exists, "the restart")
    with open(reader, "rb") as console:
        output = console.read().decode()
    job.ends(0)
    assert output.index("failed at") < output.index("restarting") < output.index("held output")


@pytest.mark.slow
def test_a_ranks_start_closes_the_open_descriptors_without_trying_every_number(run):
    launcher = """
        import os, sys
        from adjourn._cli import main
        os.closerange = None  # on some builds of Python, its time grows with `ulimit -n`
        os.dup2(1, 300)
        sys.exit(main(sys.argv[2:]))
    """
    before = sys.executable, run.write(launcher, "launch.py", prelude="")
    job = run.launch("--no-python", "ls", "/proc/self/fd", ranks=1, before=before)
    assert job.ends(0).lines == ["0", "1", "2", "3"]
