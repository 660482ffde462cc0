"""Stop together on SIGTERM or SIGUSR1, with one consistent checkpoint. Run again to resume.

adjourn run --nproc-per-node 4 examples/preemption.py checkpoint.pt 100000
"""

import os
import sys

import torch
from torch import nn

import adjourn

path, steps = sys.argv[1], int(sys.argv[2])

with adjourn.process_group() as group:
    net = nn.Linear(16, 1).to(group.device)
    step = 0
    if os.path.exists(path):
        state = torch.load(path, map_location=group.device)
        net.load_state_dict(state["net"])
        step = state["step"]
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    first = step
    while step < steps and not group.should_stop():
        if step == first and group.is_main:
            print(f"training from step {step}", flush=True)
        x = torch.randn(32, 16, device=group.device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True)).backward()
        optimizer.step()
        step += 1
    if group.is_main:
        with group.uninterrupted():
            torch.save({"net": net.state_dict(), "step": step}, f"{path}.tmp")
            os.replace(f"{path}.tmp", path)
        print(f"saved step {step}", flush=True)
