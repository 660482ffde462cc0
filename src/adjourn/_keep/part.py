"""How one object's small state is read and set."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Part(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    # For another world size. True: any rank's state will do. None: if all ranks had the same.
    is_shared: bool | None = None

    # So that the adapters for frameworks can pass a part to `keep()`.
    def state_dict(self) -> Any:
        return self.get()

    def load_state_dict(self, state: Any) -> None:
        self.set(state)
