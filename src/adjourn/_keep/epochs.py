"""Where a `Trainer` of transformers is in its epochs, also when the global batch has changed.

At the same size, `Position` repeats the epoch's random numbers. At another, the samples that are
left are shared out anew, so that none comes twice. This runs in a rank.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from adjourn._keep import context, loaders
from adjourn._keep.loaders import Position


class Place(NamedTuple):
    step: int
    epoch: int
    first_step: int  # of that epoch
    # The rest is for a job that resumes with another global batch.
    samples: int = 0  # that the epoch has used
    sizes: list[int] | None = None  # the ranks, the samples in a global batch, the accumulation
    shift: int = 0  # of the step, over what whole epochs of this size would give


class Epoch:
    def __init__(self, kept: Place | None, arguments: Any) -> None:
        self.place, self.is_resuming = kept or Place(0, -1, 0), kept is not None
        self.length = 0  # in steps, once the trainer has counted them
        self._arguments, self._accumulation = arguments, arguments.gradient_accumulation_steps
        self._is_resized = False
        self._rest: _Rest | None = None
        self._kept: dict[str, Any] = {}
        self._swap = contextlib.ExitStack()

    def count_steps(
        self, count: Callable[..., Any], args: Any, dataloader: Any, *more: Any, **named: Any
    ) -> Any:
        """Wraps `set_initial_training_values`. The steps so far may have had another size."""
        epochs, self.length, *others, steps = count(args, dataloader, *more, **named)
        self.follow(dataloader)
        ranks, place = context.place()[1], self.place
        self._batch = ranks * (getattr(dataloader, "batch_size", None) or 1)
        with contextlib.suppress(AttributeError, TypeError):  # not Accelerate's, or of no one size
            self._batch = int(dataloader.total_batch_size)
        sizes = [ranks, self._batch, self._accumulation]
        if place.sizes not in (None, sizes):
            self._is_resized, done = True, min(self._steps_for(place.samples), self.length)
            shift = place.step - done - place.epoch * self.length if epochs < sys.maxsize else 0
            place = place._replace(first_step=place.step - done, shift=shift)
        self.place = place._replace(sizes=sizes)
        if place.shift and args.max_steps > 0:
            return math.ceil((steps - place.shift) / self.length), self.length, *others, steps
        return epochs, self.length, *others, steps + place.shift

    def _steps_for(self, samples: int) -> int:
        """How many of the epoch's steps count as done, once so many samples are used."""
        steps, sampler = samples / (self._batch * self._accumulation), _plain_sampler(self._loader)
        return math.floor(steps) if sampler and samples < len(sampler) else math.ceil(steps)

    def follow(self, loader: Any) -> None:
        """The trainer may wrap its loader after it has counted the steps."""
        self._loader, self._position = loader, Position([loader])

    def get(self) -> dict[str, Any]:
        return self._position.get() | {"rest": self._rest.first if self._rest else None}

    def set(self, state: dict[str, Any]) -> None:
        self._kept = state

    def place_after(self, step: int) -> Place:
        batches = (step - self.place.first_step) * self._accumulation
        samples = self._rest.samples_after(batches) if self._rest else batches * self._batch
        return self.place._replace(step=step, samples=samples)

    def begin(self, step: int) -> None:
        epoch, done, self._rest = self.place.epoch + 1, 0, None
        if epoch == 0:  # the script's own checkpoint may be further
            epoch, done = divmod(step, self.length)
            done = 0 if self._arguments.ignore_data_skip else done
        self.place = self.place._replace(epoch=epoch, first_step=step - done)
        self._swap.close()
        self._position.begin(done * self._accumulation)

    def batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        return self._position.follow(iterator)

    def resume(self) -> Iterator[Any] | None:
        """Gives the rest of the epoch, or None if the trainer's own way to skip batches must do."""
        loader, place, self.is_resuming = self._loader, self.place, False
        for each in loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(place.epoch)
        skipped = (place.step - place.first_step) * self._accumulation
        first = [place.samples, skipped] if self._is_resized else self._kept.get("rest")
        if first and (sampler := _plain_sampler(loader)):
            self._rest = _Rest(loader.batch_sampler, sampler, first)
            swapped = loaders.swapped(loader.base_dataloader, {"batch_sampler": self._rest})
            self._swap.enter_context(swapped)
        if self._kept and not self._is_resized:
            self._position.load(self._kept)
            return self._position.resume(lambda: iter(loader))[0]
        self._position.begin(0 if self._rest else skipped)
        return self.batches(iter(loader)) if self._rest else None


def _plain_sampler(loader: Any) -> Any:
    """The sampler of a loader of Accelerate's, if its samples may be put into any batches."""
    batches: Any = loader.batch_sampler if hasattr(loader, "synchronized_generator") else None
    if context.place()[1] > 1:
        batches = None if getattr(batches, "split_batches", True) else batches.batch_sampler
    if type(batches) is not BatchSampler or batches.drop_last:
        return None
    return (
        batches.sampler if isinstance(batches.sampler, RandomSampler | SequentialSampler) else None
    )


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
