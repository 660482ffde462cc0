"""With FAILS set, this writes the sample of format 3, which has a base and parts."""

import os

import torch

import adjourn
from adjourn._keep import folder_writer, frozen

frozen.SMALLEST_BYTES = folder_writer._PART_BYTES = 1  # so that a tiny model counts as large
model = torch.nn.ParameterList(torch.zeros(2) for _ in range(4))
for weight in model[2], model[3]:
    weight.requires_grad_(False).fill_(7 * ("FAILS" in os.environ))
optimizer = torch.optim.SGD([model[0], model[1]], lr=1.0)
state = adjourn.keep(folder="kept")
for number in state.resume(range(6)):
    assert number != 4 or "FAILS" not in os.environ
    optimizer.zero_grad()
    (model[0] + model[1]).sum().backward()
    optimizer.step()
    state.commit()
print([weight[0].item() for weight in model])
