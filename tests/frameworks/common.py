"""What the framework scripts share: a tiny task, and a fault at a chosen step."""

import os
import sys
import time

import torch

RANK = int(os.environ["RANK"])
FAULT, FORM = sys.argv[1:3]
STEPS = 8
seen = []


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, index):
        return {"x": torch.full((4,), index / 10), "labels": torch.tensor([index / 5])}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(self.layer(x), labels)}


class Enough(BaseException):
    """Takes one rank out of the framework's loop, as an early `return` would."""


def at_step(step):
    seen.append(step)
    if step != 4 or os.path.exists("struck"):
        return
    if FAULT == "signal":
        os.write(1, b"READY\n")
    elif RANK == 1 and FAULT != "none":
        os.write(1, b"READY\n")
        while FAULT == "raises_when_told" and not os.path.exists("strike"):
            time.sleep(0.05)
        open("struck", "w").close()
        raise Enough if FAULT == "returns" else ValueError("bad batch")


def pace():
    time.sleep(0.5 * (FAULT == "signal" and len(seen) > 4))


def main(train):
    def run():
        seen.clear()
        try:
            train()
        except Enough:
            return
        steps = f"steps {seen[0]} to {seen[-1]} in process {os.getpid()}"
        os.write(1, f"rank {RANK} trained {steps}\n".encode())

    if FORM == "unchanged":
        return run()
    import adjourn

    if FORM == "block":
        with adjourn.process_group():
            return run()
    for attempt in adjourn.attempts(2):
        with attempt:
            run()
