"""Other users, other jobs and port scanners get nothing from a job, and the job goes on."""

import os
import re
import select
import socket
import stat
import subprocess
import sys

import psutil
import pytest
from harness import SECONDS, TESTS, free_port, until
from node_jobs import c10d, static

pytestmark = pytest.mark.slow

TRAIN = """
    dist.init_process_group("gloo")
    say("size", dist.get_world_size())
    done = torch.zeros(1)
    while not done:
        time.sleep(0.05)
        done += os.path.exists("finish")
        dist.all_reduce(done)
"""
# A rank fails once, so that the store holds a cause and its traceback.
RETRIES = """
    for attempt in adjourn.attempts(2):
        with attempt as group:
            assert group.attempt or rank == 0, "record 17 is bad"
            dist.barrier()
            say("port", os.environ["MASTER_PORT"])
            while not os.path.exists("finish"):
                time.sleep(0.05)
"""
QUICK = "--rdzv-conf=last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=60"


@pytest.fixture
def other_user(run):
    """The options that run a job as nobody, who may read our Python wherever that is installed."""
    may_read = "+dac_read_search"
    words = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    words += [f"--inh-caps={may_read}", f"--ambient-caps={may_read}"]
    if subprocess.run(" ".join([*words, "true"]), shell=True, capture_output=True).returncode:
        pytest.skip("a second user needs root and setpriv")
    run.folder.chmod(0o777)
    own = run.folder / "nobody"
    return {"before": words, "env": {"HOME": own, "ADJOURN_RUNTIME_DIR": own / "jobs"}}


def at_home(run, name):
    return {"HOME": run.folder / name, "ADJOURN_SECRET": None}


def mock_client(run, other_user, *arguments):
    words = *other_user["before"], sys.executable, TESTS / "mock_stranger.py", *arguments
    return run.start(*words, env=other_user["env"]).ends(0).says("TRIED")


def launchers_ports(job):
    """Those of the launcher and of its responder."""
    own = [job.process, *(p for p in job.process.children() if "-I" in p.cmdline())]
    sockets = (each for process in own for each in process.net_connections("tcp"))
    return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}


def is_hung_up_on(caller):
    while select.select([caller], [], [], 0)[0]:
        if not caller.recv(64):
            return True
    return False


def test_another_user_can_neither_read_nor_end_a_job_on_one_node(fresh, other_user):
    job = fresh.adjourn(RETRIES, env=at_home(fresh, "home")).wait_for("port", 2)
    port = re.search(r"^port (\d+)", job.output, re.MULTILINE)[1]
    seen = mock_client(fresh, other_user, port)
    seen.says("adjourn/").never_says("record 17", "AssertionError", "train.py")
    (fresh.folder / "finish").touch()
    job.ends(0).says("record 17").never_says("secret")
    assert not (fresh.folder / "home").exists()


def test_nor_ranks_that_have_no_launcher(run, other_user):
    jobs = [job.wait_for("port") for job in run.by_hand(RETRIES)]
    port = re.search(r"^port (\d+)", jobs[0].output, re.MULTILINE)[1]
    mock_client(run, other_user, port).never_says("record 17", "AssertionError")
    (run.folder / "finish").touch()
    for job in jobs:
        job.ends(0).never_says("secret")


def test_a_running_job_refuses_each_kind_of_stranger_and_still_takes_its_own(run, other_user):
    name, port, home = run.write(TRAIN), free_port(), at_home(run, "home")
    ports = range(first_port := port + 5000, first_port + 20)
    run.write("Name: adjourn\nVersion: 99\n", "site/adjourn-99.dist-info/METADATA", prelude="")

    def start(script=name, *arguments, env=home, **options):
        flags = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=7", QUICK
        words = "--nnodes=1:2", *flags, f"--ports={ports[0]}-{ports[-1]}", script
        return run.launch(*words, *arguments, ranks=1, env=env, **options)

    first = start().wait_for("size 1")
    file = run.folder / "home/.config/adjourn/secret"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    served = launchers_ports(first)
    assert len(served) == 4 and served - {port} <= set(ports)
    callers = [socket.create_connection(("127.0.0.1", each), SECONDS) for each in served]

    told = {**other_user["env"], "ADJOURN_SECRET": file.read_text()}
    user = other_user["before"]
    strangers = {
        "it has another secret": start(before=user, env=told | {"ADJOURN_SECRET": None}),
        "its user is root, not ": start(before=user, env=told),
        "its script is train.py, not other.py; its script has other arguments": start(
            run.write(TRAIN, "other.py"), "--lr=3"
        ),
        "its version of adjourn is 0.": start(env=home | {"PYTHONPATH": "site"}),
    }
    for reason, stranger in strangers.items():
        stranger.ends(2).says(reason, "another --rdzv-id").never_says("size ", "is a spare")
    mock_client(run, other_user, port, 7).says("responders").never_says("train.py")
    assert not (run.folder / "unpickled").exists()

    # The port for restarts has no server yet, so its caller waits in the kernel's backlog.
    until(lambda: sum(map(is_hung_up_on, callers)) == 3, "the end of the silent connections")
    first.never_says("has joined", "lost", "secret")
    start().wait_for("size 2")
    (run.folder / "finish").touch()
    first.ends(0)
    run.jobs[-1].ends(0)


def test_first_nodes_that_share_no_secret_run_and_say_so_once(run):
    name, port = run.write(TRAIN), free_port()
    (run.folder / "read-only").touch()  # no folder can be made below a file
    homes = "one", "read-only"
    jobs = [c10d(run, name, port, 2, env=at_home(run, home)) for home in homes]
    for job in jobs:
        job.wait_for("size 2")
    jobs.append(c10d(run, name, port, 2, env=at_home(run, "three")).wait_for("is a spare"))
    (run.folder / "finish").touch()
    assert sum(job.ends(0).output.count("Set ADJOURN_SECRET") for job in jobs) == 1


def test_a_secret_that_was_set_is_never_given_up(run):
    other = [["env", f"ADJOURN_SECRET={os.urandom(8).hex()}"], []]
    for job in static(run, TRAIN, before=other):
        job.ends(2).says("do not have the same secret").never_says("size")
