"""A DeepSpeed loop gives its engine and optimizer to keep(every=1). Rank 1 is killed at step 10.
The argument has more of DeepSpeed's settings, as JSON.

Right: the weights equal those of an undisturbed run.
"""

import json
import os
import signal
import sys

import deepspeed.comm.torch
import torch
import torch.distributed as dist

import adjourn

FIRST = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"


def for_teacher(config):
    """As in TRL: without an optimizer, only stage 3 is of any use."""
    is_partitioned = config["zero_optimization"]["stage"] == 3
    return config | {"scheduler": {}} | ({} if is_partitioned else {"zero_optimization": {"stage": 0}})


def train(kept):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    net[0].bias.requires_grad = False
    schedule = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.05, "warmup_num_steps": 15}}
    config = {"train_micro_batch_size_per_gpu": 4, "scheduler": schedule} | json.loads(sys.argv[1])
    adam = torch.optim.AdamW(net.parameters(), lr=0.05)
    engine, optimizer, _, _ = deepspeed.initialize(model=net, optimizer=adam, config=config)
    teacher, *_ = deepspeed.initialize(model=torch.nn.Linear(8, 1).requires_grad_(False), config=for_teacher(config))
    teacher.eval()
    torch.manual_seed(dist.get_rank())
    state = adjourn.keep(model=engine, optimizer=optimizer, every=1) if kept else None
    for step in range(state.step if kept else 0, 20):
        if kept and FIRST and (step, dist.get_rank()) == (10, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        batch = torch.randn(4, 8).to(net[0].weight.dtype)
        engine.backward((engine(batch) - teacher(batch).detach()).square().mean())
        engine.step()
        if kept:
            state.commit()
    return engine(torch.ones(4, 8).to(net[0].weight.dtype)).detach()


sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # so that nothing is compiled
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
difference = (train(True) - train(False)).abs().max().item()
if dist.get_rank() == 0:
    print("WRONG" if difference else "RIGHT", "largest difference:", difference)
