"""A job succeeds, with ten groups whose shutdown takes half a second each."""

import time

import torch.distributed as dist


class Slow(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)

    def getBackendName(self):
        return "slow"

    def shutdown(self):
        time.sleep(0.5)
        ended.append(self)


ended = []
dist.Backend.register_backend("slow", Slow, devices=["cpu"])
dist.init_process_group("slow")
groups = [dist.new_group() for _ in range(9)]
dist.destroy_process_group()
assert len(ended) == 10
print("after destroy: evaluate and upload")
