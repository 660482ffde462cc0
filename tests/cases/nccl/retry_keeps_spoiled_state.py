"""The pattern of examples/retry.py: a copy of the last good state, taken in uninterrupted().

Each step adds the sum of a one from every rank. Rank 1 fails once, before step 5.
Right: every rank ends with 10 steps times 2 ranks, which is 20.
"""

import time

import gpus  # noqa: F401
import torch
import torch.distributed as dist

import adjourn

good = {"step": 0, "weight": torch.zeros(1)}
for attempt in adjourn.attempts(2):
    with attempt as group:
        shared = [good]
        dist.broadcast_object_list(shared, src=0)
        weight = shared[0]["weight"].to(group.device)
        print(f"rank {group.rank} starts at step {shared[0]['step']} with {weight.item()}")
        for step in range(shared[0]["step"], 10):
            if (group.attempt, group.rank, step) == (0, 1, 5):
                time.sleep(0.5)
                raise RuntimeError("a passing fault")
            gradient = torch.ones(1, device=group.device)
            dist.all_reduce(gradient)
            weight += gradient
            with group.uninterrupted():
                good.update(step=step + 1, weight=weight.clone())
        result = weight.item()
print(f"result {result}")
