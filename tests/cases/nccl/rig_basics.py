"""No adjourn. Collectives are right, the host runs ahead, DDP matches the CPU, and the recorder fills.

Right: each rank prints "ok", and the status is 0.
"""

import copy
import os
import pickle

import gpus
import torch
import torch.distributed as dist
from torch import nn

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.cuda.set_device(gpus.mine)
dist.init_process_group("nccl", device_id=torch.device("cuda", gpus.mine))
mine, total = torch.full((3,), rank + 1.0, device="cuda"), size * (size + 1) / 2

dist.all_reduce(x := mine.clone(), group=dist.new_group())
assert x.tolist() == [total] * 3
dist.broadcast(x := mine.clone(), 1)
assert x.tolist() == [2] * 3
dist.all_gather(parts := [torch.empty_like(mine) for _ in range(size)], mine)
assert [part[0].item() for part in parts] == list(range(1, size + 1))
dist.reduce_scatter(x, [mine] * size)
assert x.tolist() == [total] * 3
dist.send(mine, rank + 1) if rank % 2 == 0 else dist.recv(x, rank - 1)
assert rank % 2 == 0 or x[0] == rank
dist.all_gather_object(names := [None] * size, f"rank {rank}")
assert names[1] == "rank 1"

torch.cuda._sleep(10**9)  # a second
dist.all_reduce(x)
assert not torch.cuda.current_stream().query()
dist.barrier()

torch.manual_seed(0)
alone = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone).cuda())
data = torch.randn(4 * size, 8)
for model, batch in (alone, data), (shared, data[rank::size].cuda()):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(5):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
torch.testing.assert_close(list(alone.parameters()), [p.cpu() for p in shared.parameters()])

native = torch._C._distributed_c10d
is_new = "NCCL2" in type(dist.group.WORLD._get_backend(x.device)).__name__
dump = native._dump_fr_trace(backend="nccl2") if is_new else native._dump_nccl_trace()
assert (entries := pickle.loads(dump)["entries"])
print("ok", len(entries), [(e["profiling_name"], e["state"]) for e in entries[:2]])
dist.destroy_process_group()
