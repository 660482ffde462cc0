"""A model of a given size, and the memcpy that its copies are compared with."""

import ctypes
import time

import torch
from job import note
from torch import nn

TENSOR_BYTES = 4_000_000


class Layers(nn.Module):
    """Tensors of about 4 MB, with the cheapest step that gives each a gradient."""

    def __init__(self, size):
        super().__init__()
        count = max(1, round(size / TENSOR_BYTES))
        elements = size // count // torch.float32.itemsize
        self.weights = nn.ParameterList(torch.full([elements], 1.0 + n) for n in range(count))

    def forward(self):
        return sum(weight.sum() for weight in self.weights)


def make_state(megabytes, kind):
    """With "adamw", two thirds of the state are the optimizer's. With "weights", it has none."""
    size = megabytes * 1_000_000
    if kind == "adamw":
        model = Layers(size // 3)
        return model, torch.optim.AdamW(model.parameters(), fused=True)
    model = Layers(size)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def update(model, optimizer):
    optimizer.zero_grad(set_to_none=False)
    model().backward()
    optimizer.step()


def checksum(model, optimizer):
    tensors = [
        *model.parameters(),
        *(t for each in optimizer.state.values() for t in each.values()),
    ]
    return sum(int(tensor.detach().view(torch.int32).sum(dtype=torch.int32)) for tensor in tensors)


def timed(action):
    began = time.perf_counter()
    result = action()
    return time.perf_counter() - began, result


class Memcpy:
    """The C library's, on one thread, between two buffers whose pages exist.

    Over 1 GB, the time of that much is scaled up, to leave the memory to the state.
    """

    def __init__(self, megabytes):
        self._size, self._scale = min(megabytes, 1000) * 1_000_000, max(megabytes / 1000, 1)
        self._buffers = [torch.ones(self._size, dtype=torch.uint8) for _ in range(2)]

    def seconds(self):
        addresses = [buffer.data_ptr() for buffer in self._buffers]
        return timed(lambda: ctypes.memmove(*addresses, self._size))[0] * self._scale

    def in_pieces(self):
        """A very large memcpy bypasses the cache, and so beats one call for each tensor."""
        for start in range(0, self._size, TENSOR_BYTES):
            addresses = [buffer.data_ptr() + start for buffer in self._buffers]
            ctypes.memmove(*addresses, min(TENSOR_BYTES, self._size - start))

    def compare(self, name, attempt, action):
        """Notes the time of the action, and the mean of a memcpy before it and one after it."""
        before = self.seconds()
        seconds, result = timed(action)
        note(f"{name}.memcpy", attempt, (before + self.seconds()) / 2)
        note(name, attempt, seconds)
        return result
