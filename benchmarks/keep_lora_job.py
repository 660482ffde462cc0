"""Trains adapters on a frozen base, and then fails: `keep_lora_job.py MEGABYTES`."""

import os
import sys
from pathlib import Path

import torch
from job import note
from keep_layers import Layers, timed, update

import adjourn

SHARE, STEPS = 0.005, 5  # the adapters' of the base

size = int(sys.argv[1]) * 1_000_000
adapters, base = Layers(int(SHARE * size)), Layers(size).requires_grad_(False)
model = torch.nn.ModuleDict({"base": base, "adapters": adapters})
optimizer = torch.optim.AdamW(adapters.parameters())
state = adjourn.keep(model=model, optimizer=optimizer, every=1, folder="kept")
for _ in range(STEPS):
    update(adapters, optimizer)
    note("snapshot", 0, timed(state.commit)[0])

note("trained", 0, 3 * sum(each.nbytes for each in adapters.parameters()))
descriptors = [each for each in Path("/proc/self/fd").iterdir() if each.exists()]
slots = [each for each in descriptors if "adjourn-weights" in os.readlink(each)]
note("copy", 0, max(each.stat().st_blocks * 512 for each in slots))
sys.exit(1)
