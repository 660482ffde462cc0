"""The job of job.py under each peer, set up to recover as fast as it can.

Run by `run.py` with the interpreter of the peers' own environment: `peers.py NAME RANKS`.
"""

import multiprocessing
import os
import socket
import sys
import time

import job
import torch.distributed as dist

FAULTS = int(os.environ["BENCH_FAULTS"])


def fork_server(ranks):
    """Torch elastic by hand: ranks from a preloaded fork server, and a 10 ms monitor."""
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    preloaded = ["torch", "torch._dynamo", "torch.distributed.launcher.api", "job"]
    multiprocessing.set_forkserver_preload(preloaded)
    config = LaunchConfig(
        min_nodes=1, max_nodes=1, nproc_per_node=ranks, run_id="bench", max_restarts=FAULTS,
        rdzv_backend="c10d", rdzv_endpoint="127.0.0.1:0", local_addr="127.0.0.1",
        start_method="forkserver", monitor_interval=0.01,
    )  # fmt: skip
    elastic_launch(config, job.main)("train")


def floor(ranks):
    """A bare fork and init, with no failure to notice and nothing to clean up."""
    import torch._dynamo  # noqa: F401

    for attempt in range(FAULTS + 1):
        listener = socket.create_server(("127.0.0.1", 0))
        port, children = listener.getsockname()[1], []
        if attempt:
            job.note("fault", attempt - 1)
        for rank in range(ranks):
            if (pid := os.fork()) == 0:
                serving = (
                    {"is_master": True, "master_listen_fd": listener.fileno()} if rank == 0 else {}
                )
                store = dist.TCPStore("127.0.0.1", port, wait_for_workers=False, **serving)
                dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
                job.train(attempt, steps=1, may_fail=False)
                dist.barrier()
                os._exit(0)
            children.append(pid)
        for pid in children:
            os.waitpid(pid, 0)
        listener.close()
        time.sleep(0.1)


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
