"""With FAILS set, this writes the sample of format 2. Each step takes 1 from the weight."""

import os

import torch

import adjourn

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
loader, seen = torch.utils.data.DataLoader(range(6)), []
state = adjourn.keep(folder="kept")
for number in state.resume(loader):
    assert number != 4 or "FAILS" not in os.environ
    optimizer.zero_grad()
    model(torch.ones(1)).sum().backward()
    optimizer.step()
    state.commit()
    seen.append(number.item())
print(model.weight.item(), seen)
