"""Where a `Trainer` of transformers is in its epoch, also when the global batch has changed.

At the same size, `Position` repeats the epoch's random numbers. At another, the samples that are
left are shared out anew, so that none comes twice. This runs in a rank.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from adjourn._keep import context, loaders
from adjourn._keep.loaders import Position


class Epoch:
    def __init__(self, loader: Any, accumulation: int) -> None:
        self._loader, self._accumulation = loader, accumulation
        self._position, self._ranks = Position([loader]), context.place()[1]
        self._batch = self._ranks * (getattr(loader, "batch_size", None) or 1)
        with contextlib.suppress(AttributeError, TypeError):  # not Accelerate's, or of no one size
            self._batch = int(loader.total_batch_size)
        self._rest: _Rest | None = None
        self._kept: dict[str, Any] = {}
        self._swap = contextlib.ExitStack()

    @property
    def sizes(self) -> list[int]:
        return [self._ranks, self._batch, self._accumulation]

    def follow(self, loader: Any) -> None:
        """The trainer may have wrapped its loader since."""
        self._loader, self._position = loader, Position([loader])

    def get(self) -> dict[str, Any]:
        return self._position.get() | {"rest": self._rest and self._rest.first}

    def set(self, state: dict[str, Any]) -> None:
        self._kept = state

    def begin(self, steps_done: int) -> None:
        self._rest = None
        self._swap.close()
        self._position.begin(steps_done * self._accumulation)

    def batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        return self._position.follow(iterator)

    def samples_after(self, steps: int) -> int:
        batches = steps * self._accumulation
        return self._rest.samples_after(batches) if self._rest else batches * self._batch

    def steps_for(self, samples: int) -> int:
        """How many of the epoch's steps count as done, once so many samples are used."""
        steps = samples / (self._batch * self._accumulation)
        sampler = self._plain_sampler()
        return math.floor(steps) if sampler and samples < len(sampler) else math.ceil(steps)

    def _plain_sampler(self) -> Any:
        """The sampler, if its samples can be put into batches in any way."""
        batches = getattr(self._loader, "batch_sampler", None)
        is_shared_out = hasattr(batches, "batch_sampler") and not getattr(
            batches, "split_batches", True
        )
        inner = batches.batch_sampler if batches and is_shared_out else batches
        is_plain = type(inner) is BatchSampler and (is_shared_out or self._ranks == 1)
        sampler = getattr(inner, "sampler", None)
        is_plain &= isinstance(sampler, RandomSampler | SequentialSampler) and not getattr(
            inner, "drop_last", True
        )
        return sampler if is_plain and hasattr(self._loader, "base_dataloader") else None

    def resume(self, epoch: int, steps_done: int, samples: int | None) -> Iterator[Any] | None:
        """Gives the rest of the epoch, or None if the trainer's own way to skip batches must do.

        `samples` are those used so far, if the global batch was another.
        """
        loader, is_exact = self._loader, samples is None and bool(self._kept)
        for each in loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        first = (
            self._kept.get("rest")
            if is_exact
            else samples and [samples, steps_done * self._accumulation]
        )
        self.begin(steps_done)
        if first and (sampler := self._plain_sampler()):
            self._position.begin()
            self._rest = _Rest(loader.batch_sampler, sampler, first)
            swapped = loaders.swapped(loader.base_dataloader, {"batch_sampler": self._rest})
            self._swap.enter_context(swapped)
        if is_exact:
            self._position.load(self._kept)
            return self._position.resume(lambda: iter(loader))[0]
        return self.batches(iter(loader)) if self._rest else None


class _Rest:
    """A batch sampler for the samples that are left. They fill the epoch's last batches evenly."""

    def __init__(self, batches: Any, sampler: Any, first: list[int]) -> None:
        self._batches, self._sampler, self.first = batches, sampler, first
        self._rank, self._ranks = context.place()
        self._used, self._skipped = first  # samples, and the batches that count as done
        self._left = max(len(sampler) - self._used, 0)
        self._count = min(len(batches) - self._skipped, self._left // self._ranks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def __len__(self) -> int:
        return len(self._batches)

    def _end_of(self, parts: int) -> int:
        return self._used + parts * self._left // max(self._count * self._ranks, 1)

    def samples_after(self, batches: int) -> int:
        return self._end_of((batches - self._skipped) * self._ranks)

    def __iter__(self) -> Iterator[list[int]]:
        order = list(self._sampler)
        for part in range(self._rank, self._count * self._ranks, self._ranks):
            yield order[self._end_of(part) : self._end_of(part + 1)]
