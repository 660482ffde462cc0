"""The job of job.py under each peer, set up to recover as fast as it can.

Run by `run.py` with the interpreter of the peers' own environment: `peers.py NAME RANKS`.
"""

import contextlib
import gc
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from datetime import timedelta

import job
import torch
import torch.distributed as dist

FAULTS = int(os.environ["BENCH_FAULTS"])
PORT = int(os.environ["BENCH_PORT"])
QUICK = timedelta(seconds=0.1)  # on gloo, both in-process peers recover only by a timeout
POLL = timedelta(seconds=0.01)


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
    elastic_launch(config, job.main)("early")


def paused_rank(ranks):
    import torch._dynamo

    with contextlib.suppress(ImportError):
        import torch.profiler._cupti_monitor  # noqa: F401
    gc.collect()
    print(flush=True)
    attempt, rank, port = map(int, input().split())
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    job.train(attempt, steps=1, may_fail=False)
    print(flush=True)
    input()


def release(ranks):
    """Kill the old interpreters and release paused ones, with no failure to notice."""
    command, old = [sys.executable, __file__, "paused_rank", str(ranks)], []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    for attempt in range(FAULTS + 1):
        new = [subprocess.Popen(command, **pipes) for _ in range(ranks)]
        for process in new:
            process.stdout.readline()
        time.sleep(1)
        if attempt:
            job.note("fault", attempt - 1)
        end(old)
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        serving = {"is_master": True, "master_listen_fd": listener.detach()}
        store = dist.TCPStore("127.0.0.1", port, wait_for_workers=False, **serving)
        for rank, process in enumerate(new):
            print(attempt, rank, store.port, file=process.stdin)
        for process in new:
            while process.stdout.readline().strip():  # gloo's greeting
                pass
        old = new
    end(old)


def end(processes):
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()


def nvidia_inprocess(ranks):
    """Started by torchrun."""
    del os.environ["LOCAL_RANK"]  # or the wrapper asks for a GPU
    import torch._dynamo  # noqa: F401
    from nvidia_resiliency_ext import inprocess

    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    polls = "monitor_thread", "monitor_process", "progress_watchdog"

    @inprocess.Wrapper(
        store_kwargs={"host_name": "127.0.0.1", "port": PORT},
        last_call_wait=POLL,
        **{f"{name}_interval": POLL for name in polls},
    )
    def train(call: inprocess.CallWrapper = None):
        keys, rank = dist.PrefixStore(str(call.iteration), store), int(os.environ["RANK"])
        dist.init_process_group("gloo", store=keys, rank=rank, world_size=ranks)
        shorten = dist.distributed_c10d._set_pg_timeout
        job.train(call.iteration, after_first_step=lambda: shorten(QUICK))
        dist.destroy_process_group()

    gc.freeze()  # the wrapper runs full collections between attempts
    train()


def torchft_replica(rank, ranks):
    """There are no attempts here: a step that has failed is made again."""
    import torchft

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    net = job.make_net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(QUICK), net.load_state_dict, net.state_dict, ranks,
        use_async_quorum=False, init_sync=False, rank=0, world_size=1, replica_id=str(rank),
        store_addr="127.0.0.1", store_port=store.port, hostname="127.0.0.1",
        lighthouse_addr=f"http://127.0.0.1:{PORT}",
    )  # fmt: skip
    optimizer = torchft.Optimizer(manager, optimizer)
    for attempt in range(FAULTS):
        fails = rank == 1
        while manager.current_step() < 3 * attempt + 3:
            optimizer.zero_grad()
            if fails and manager.current_step() == 3 * attempt + 2:
                fails = job.note("fault", attempt)
                manager.report_error(RuntimeError("injected fault"))
            net(torch.randn(16, 64)).sum().backward()
            # By hand, because the hook of torchft 0.2.0's DDP fails an assertion after a timeout.
            for work in [manager.allreduce(weight.grad) for weight in net.parameters()]:
                work.wait()
            optimizer.step()
        job.note("step", attempt + 1)
        time.sleep(0.3)
    os._exit(0)


def torchft(ranks):
    """Each rank is a replica group of its own, as in torchft's DDP example."""
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(f"127.0.0.1:{PORT}", ranks, join_timeout_ms=10, quorum_tick_ms=10)
    try:
        torch.multiprocessing.spawn(torchft_replica, (ranks,), ranks)
    finally:
        lighthouse.shutdown()


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
