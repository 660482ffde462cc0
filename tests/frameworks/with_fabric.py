import os

import torch
from common import STEPS, Data, Net, at_step, main, pace
from lightning.fabric import Fabric


def train():
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    net = Net()
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.01))
    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(Data()))
    state = {"model": model, "optimizer": optimizer, "next": 0}
    if os.path.exists("saved"):
        fabric.load("saved", state)
    for step, batch in zip(range(state["next"], STEPS), loader, strict=False):
        at_step(step)
        fabric.backward(model(**batch)["loss"])
        optimizer.step()
        pace()
        if step == 2:
            fabric.save("saved", state | {"next": 3})


main(train)
