"""From the death of one of three nodes to the next first step, with a fourth as the spare."""

import contextlib
import sys
import time

import psutil
from measure import HERE, Run, free_port

NODES = 3
# As on a host of its own, so that any node may die.
RENDEZVOUS = """
import sys, time, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True, wait_for_workers=False)
time.sleep(3600)
"""


def kill_node(run, rank):
    """Gives the time. All its processes are stopped first, so that none can tell of the others."""
    ranks = map(psutil.Process, map(int, run.values("ready")))
    victim = next(each for each in ranks if each.environ()["RANK"] == str(rank))
    launcher = next(each for each in victim.parents() if each in run.launchers)
    doomed = [launcher, *launcher.children(recursive=True)]
    moment = time.monotonic()
    run.note("fault", 0, moment)
    for act in psutil.Process.suspend, psutil.Process.kill:
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(process)
    return moment


def seconds(launcher, rank=1):
    port = free_port()
    flags = [f"--nnodes={NODES}", "--max-restarts=3", "--local-addr=127.0.0.1", "--rdzv-id=1"]
    flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    command = [*launcher, *flags, "--rdzv-conf=is_host=0", HERE / "job.py", "idle"]
    with Run([sys.executable, "-c", RENDEZVOUS, port], *[command] * (NODES + 1)) as run:
        run.wait_for("ready", NODES)
        run.wait_until_quiet()
        moment = kill_node(run, rank)
        run.wait_for("step", 2 * NODES)
        return run.last("step", 1) - moment
