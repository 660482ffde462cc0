"""The training of keep_job.py as one replica of torchft: `keep_torchft.py REPLICA`.

Each replica runs under a torchrun of its own, which restarts it, as in torchft's DDP example.
Both are needed for a step, so that the batches and the weights equal those of the other contenders.
"""

import os
import sys
from datetime import timedelta

import keep_training as training
import torch
import torch.distributed as dist
import torchft
from job import faults_so_far, note
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

REPLICAS = 2
LIGHTHOUSE = f"127.0.0.1:{os.environ['BENCH_PORT']}"
TIMEOUT = timedelta(seconds=120)  # the survivor waits for the restart within this


def listen_on_loopback():
    """The manager of torchft 0.2.0 listens on all interfaces, and has no option for that."""
    server = torchft.manager.ManagerServer
    torchft.manager.ManagerServer = lambda **given: server(**given | {"bind": "127.0.0.1:0"})


def make_manager(replica, parts, store):
    """It heals over the process group, which is quicker than its default of HTTP."""
    group = torchft.ProcessGroupGloo(TIMEOUT)
    return torchft.Manager(
        group, lambda state: training.load_state(parts, state), lambda: training.state_of(parts),
        REPLICAS, use_async_quorum=False, init_sync=False, timeout=TIMEOUT, quorum_timeout=TIMEOUT,
        rank=0, world_size=1, replica_id=str(replica), hostname="127.0.0.1",
        store_addr="127.0.0.1", store_port=store.port, lighthouse_addr=f"http://{LIGHTHOUSE}",
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
    )  # fmt: skip


def train(replica):
    net = training.make_model()
    optimizer, scheduler = training.make_optimizer(net)
    parts = {"model": net, "optimizer": optimizer, "scheduler": scheduler}
    attempt = faults_so_far()
    note("built", attempt)

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = make_manager(replica, parts, store)
    note("wrapped", attempt)

    if attempt == 0:  # a restarted replica gets everything from its peer
        manager.load_state_dict({"step": training.load_checkpoint(parts), "batches_committed": 0})
    note("loaded", attempt)

    has_begun = False
    while manager.current_step() < training.STEPS:
        training.hold_before_fault(attempt, manager.current_step())
        manager.start_quorum()
        step, attempt = manager.current_step(), faults_so_far()
        if not has_begun:
            has_begun = True
            note("restored", attempt)
            note("first", attempt, step)
        note(f"began{step}", attempt)
        optimizer.zero_grad()
        loss = training.loss_of(net, step, replica)
        training.die_if_due(attempt, step, replica)
        loss.backward()
        # By hand, for the reason given in peers.py.
        for work in [manager.allreduce(weight.grad) for weight in net.parameters()]:
            work.wait()
        if manager.should_commit():
            optimizer.step()
            scheduler.step()
            note(f"ended{step}", attempt)
    training.note_weights(net, attempt)


if __name__ == "__main__":
    replica = int(sys.argv[1])
    listen_on_loopback()
    if replica == 0:  # which is never killed
        waits = {"join_timeout_ms": 10, "quorum_tick_ms": 10, "heartbeat_timeout_ms": 1000}
        lighthouse = LighthouseServer(LIGHTHOUSE, REPLICAS, **waits)
    train(replica)
    os._exit(0)
