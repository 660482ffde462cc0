"""No adjourn. The last reference to an NCCL backend goes, with no shutdown.

Right: torch warns that "destroy_process_group() was not called", and aborts the communicator.
"""

import torch
import torch.distributed as dist

backend = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1)
backend.allreduce([torch.ones(1, device="cuda")]).wait()
torch.cuda.synchronize()
del backend
