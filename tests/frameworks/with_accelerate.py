import os

import torch
from accelerate import Accelerator
from common import STEPS, Data, Net, at_step, main, pace


def train():
    accelerator = Accelerator(cpu=True)
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(Data())
    model, optimizer, loader = accelerator.prepare(net, optimizer, loader)
    first = 0
    if os.path.exists("saved"):
        accelerator.load_state("saved")
        first = 3
    for step, batch in zip(range(first, STEPS), loader, strict=False):
        at_step(step)
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        pace()
        if step == 2:
            accelerator.save_state("saved")
            accelerator.wait_for_everyone()
    accelerator.end_training()


main(train)
