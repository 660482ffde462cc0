"""No adjourn. A fork after is_available(), which starts the driver; device_count() does not.

Right: the first child works, and the second gets "Cannot re-initialize CUDA in forked subprocess".
"""

import os

import torch

for question in torch.cuda.device_count, torch.cuda.is_available:
    print(question.__name__, question())
    if os.fork() == 0:
        try:
            print("child:", torch.ones(2, device="cuda").sum().item())
        except RuntimeError as error:
            print("child:", error)
        os._exit(0)
    os.wait()
