"""The time from `optimizer.step()` to `commit()`, in which the state is half updated.

Failures and signals are held back meanwhile, so that some rank always has a whole state.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from adjourn._group import process
from adjourn._group.device import fence
from adjourn._group.signals import async_raise, delay
from adjourn._model.cause import AdjournError
from adjourn._os import internals, sync
from adjourn._torch import device_queue, devices, world

HOLD_SECONDS = 10.0
_UPDATES_LOOKED_AT = 10


def handled_signals() -> list[int]:
    """The guard's own handlers respect a hold. A signal with no handler is left to its default."""
    numbers = [number for number in delay.STOPPING if callable(internals.get_handler(number))]
    return [n for n in numbers if not any(guard.handlers.is_ours(n) for guard in process.guards)]


class Update:
    def __init__(self, used: set[Any]) -> None:
        self._devices = used
        self.lock = sync.RLock()
        self._hold, self._delay = contextlib.ExitStack(), contextlib.ExitStack()
        self._hooks = contextlib.ExitStack()
        self.is_held = self.is_open = False
        self._updates = 0
        self._issued: Any = None  # collectives, when the update began

    def watch(self, optimizers: list[Any], on_begin: Callable[[], None]) -> None:
        @async_raise.protected
        def begin() -> None:
            if not self.is_open:
                self.wait_for_gradients()
                self.protect()
                on_begin()
                self._updates += 1
                self.is_open, self._issued = True, self._collectives()

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
            closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
            if not callable(closure):
                return begin()

            def then_begin() -> Any:  # Lightning runs backward in the closure
                loss = closure()
                begin()
                return loss

            if "closure" in kwargs:
                return args, kwargs | {"closure": then_begin}
            return (args[0], then_begin, *args[2:]), kwargs

        for optimizer in optimizers:
            self._hooks.callback(optimizer.register_step_pre_hook(before_step).remove)

    def _collectives(self) -> Any:
        """On the CPU they only earn a warning, so counting them in the first steps will do."""
        is_counting = self._devices or self._updates <= _UPDATES_LOOKED_AT
        return device_queue.counts(world.groups()) if is_counting else None

    def has_had_collectives(self) -> bool:
        return self.is_open and self._issued != self._collectives()

    def wait_for_gradients(self) -> None:
        """The host runs ahead of a GPU. An abort would release an update on unreduced gradients."""
        for device in self._devices:
            devices.wait_for_stream(device)
        self.raise_if_aborted()

    def raise_if_aborted(self) -> None:
        """After a wait for the GPU, which an abort ends without an error."""
        if not self._devices:
            return
        fence.raise_if_up()
        for _, native in world.on_device(world.groups()):
            if hasattr(native, "get_error") and native.get_error().name != "SUCCESS":
                raise AdjournError("a collective has failed, so this step cannot be completed")

    def hold(self) -> None:
        """On any thread."""
        with self.lock:
            if not self.is_held:
                self._hold.enter_context(async_raise.hold.taken(HOLD_SECONDS))
                self.is_held = True

    def protect(self) -> None:
        if not self.is_open:
            self._delay.enter_context(delay.held_back(handled_signals(), HOLD_SECONDS))
        self.hold()

    def release(self) -> None:
        """A signal that was held back may raise here."""
        with self.lock:
            self._hold.close()
            self.is_held = False
        self._delay.close()

    def close(self) -> None:
        self._hooks.close()
        self.release()
