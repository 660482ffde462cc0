"""The job of job.py under each peer, set up to recover as fast as it can.

Run by `run.py` with the interpreter of the peers' own environment: `peers.py NAME RANKS`.
"""

import multiprocessing
import os
import socket
import sys
import time
from datetime import timedelta

import job
import torch
import torch.distributed as dist

FAULTS = int(os.environ["BENCH_FAULTS"])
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


def nvidia_inprocess(_):
    """Started by torchrun."""
    del os.environ["LOCAL_RANK"]  # or the wrapper asks for a GPU
    from nvidia_resiliency_ext import inprocess

    base = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
    polls = "monitor_thread", "monitor_process", "heartbeat", "progress_watchdog"

    @inprocess.Wrapper(
        store_kwargs={
            "port": int(os.environ["BENCH_PORT"]),
            "host_name": "127.0.0.1",
            "use_libuv": True,
        },
        last_call_wait=POLL,
        **{f"{name}_interval": POLL for name in polls},
    )
    def train(call: inprocess.CallWrapper = None):
        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        dist.init_process_group("gloo", store=dist.PrefixStore(str(call.iteration), base), **place)
        job.train(
            call.iteration, after_first_step=lambda: dist.distributed_c10d._set_pg_timeout(QUICK)
        )
        dist.destroy_process_group()

    train()


def torchft_rank(rank, lighthouse):
    import torchft

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    net = job.make_net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    group = torchft.ProcessGroupGloo(timeout=timedelta(seconds=10))
    manager = torchft.Manager(
        group, net.load_state_dict, net.state_dict, min_replica_size=int(sys.argv[2]),
        use_async_quorum=False, init_sync=False, rank=0, world_size=1, replica_id=str(rank),
        store_addr="127.0.0.1", store_port=store.port, lighthouse_addr=lighthouse, hostname="127.0.0.1",
    )  # fmt: skip
    model, stepper = (
        torchft.DistributedDataParallel(manager, net),
        torchft.Optimizer(manager, optimizer),
    )
    attempt, steps = 0, 0
    while attempt < FAULTS or steps < 3:
        stepper.zero_grad()
        before = manager.current_step()
        if steps == 2 and attempt < FAULTS and rank == 1:
            job.note("fault", attempt)
            manager.report_error(RuntimeError("injected fault"))
        else:
            model(torch.randn(16, 64)).sum().backward()
        stepper.step()
        if manager.current_step() == before:
            attempt, steps = attempt + (steps > 0), 0
            continue
        if steps == 0:
            job.note("step", attempt)
            group._pg._get_backend(torch.device("cpu")).set_timeout(QUICK)
        steps += 1
    os._exit(0)


def torchft_manager(ranks):
    """Each rank is a replica group of its own, as in torchft's DDP example."""
    from torchft.coordination import LighthouseServer

    port = os.environ["BENCH_PORT"]
    lighthouse = LighthouseServer(f"127.0.0.1:{port}", ranks, join_timeout_ms=10, quorum_tick_ms=10)
    context = multiprocessing.get_context("spawn")
    workers = [
        context.Process(target=torchft_rank, args=(r, f"http://127.0.0.1:{port}"))
        for r in range(ranks)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    lighthouse.shutdown()
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
