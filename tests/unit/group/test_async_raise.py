"""The handler that raises in the main thread."""

import pytest

from adjourn._group import async_raise
from adjourn._os import sync


def test_a_signal_that_arrives_in_the_handler_does_not_lose_a_forced_exception():
    """That exception keeps a GPU's spoiled data from the program, and the signal is repeated."""
    over, looks = sync.Flag(), []

    def is_ready(frame):
        looks.append(frame)
        async_raise.signal_main_thread()
        return False

    request = async_raise.RaiseRequest(KeyError, over, is_ready=is_ready)
    with async_raise.installed():
        async_raise._requests.append(request)
        try:
            with pytest.raises(ValueError):
                async_raise.force(ValueError, over)
        finally:
            over.set()
            async_raise._requests.remove(request)
    assert len(looks) == 1
