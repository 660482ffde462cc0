"""run.py calls this file to kill one of three nodes, and to time the next step with a spare."""

import sys
import time

import psutil
from measure import HERE, Run
from runner import STORE_SERVER, free_port, kill, tree

NODES = 3


def kill_node(run, rank):
    """Kills the node of that rank with all its processes, and returns the time of its death."""
    ranks = map(psutil.Process, map(int, run.values("ready")))
    victim = next(each for each in ranks if each.environ()["RANK"] == str(rank))
    launcher = next(each for each in victim.parents() if each in run.launchers)
    doomed = tree(launcher)
    moment = time.monotonic()
    run.note("fault", 0, moment)
    kill(doomed)
    return moment


def seconds(launcher, rank=1):
    port = free_port()
    flags = [f"--nnodes={NODES}", "--max-restarts=3", "--local-addr=127.0.0.1", "--rdzv-id=1"]
    flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    command = [*launcher, *flags, "--rdzv-conf=is_host=0", HERE / "job.py", "idle"]
    server = [sys.executable, "-c", STORE_SERVER, "127.0.0.1", port]
    with Run(server, *[command] * (NODES + 1)) as run:
        run.wait_for("ready", NODES)
        run.wait_until_quiet()
        moment = kill_node(run, rank)
        run.wait_for("step", 2 * NODES)
        return run.last("step", 1) - moment
