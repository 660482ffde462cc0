"""Gives each rank its GPU. On a machine with only one, the ranks share it."""

import os
import sys

import torch

sys.stdout.reconfigure(line_buffering=True, write_through=False)  # whole lines from each rank

mine = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    # NCCL refuses two ranks on one device only if it takes them to be on one host.
    os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
