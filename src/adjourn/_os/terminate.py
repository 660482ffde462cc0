"""Makes a last call in a rank, before C++ aborts it over an exception that no thread has caught.

That lets the guard explain an error which gloo throws on a thread of its own. The call runs as the
C++ library's terminate handler, on the thread that has thrown. That is no signal handler, so it may
run Python. It works with GNU's library alone, which torch uses on Linux.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator

from adjourn._os import threads

_Handler = ctypes.CFUNCTYPE(None)
_callbacks: list[Callable[[str], None]] = []
_earlier: list[int] = []


@functools.cache
def _library() -> ctypes.CDLL | None:
    """Returns GNU's C++ library, if the process has already loaded it."""
    try:
        library = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)
    except OSError:
        return None
    library.__cxa_current_exception_type.restype = ctypes.POINTER(ctypes.c_char_p)
    return library


def _set_handler(library: ctypes.CDLL, handler: int | None) -> int:
    """Calls `std::set_terminate`, and returns the address of the previous handler."""
    set_terminate = library["_ZSt13set_terminatePFvvE"]
    set_terminate.restype = ctypes.c_void_p
    return set_terminate(ctypes.c_void_p(handler))


def _on_terminate() -> None:
    library = _library()
    assert library
    type_info = library.__cxa_current_exception_type()  # a virtual table, and then the name
    name = type_info[1].decode() if type_info else ""
    for callback in _callbacks[-1:]:
        on_error = threads.warn("explaining an abort", "only the signal is reported")
        threads.call_reporting(functools.partial(callback, name), on_error)
    # This call keeps the GIL. At the abort, faulthandler reads every thread's stack, and it would
    # crash on one that is running, so that the rank would be reported as killed by SIGSEGV.
    ctypes.PYFUNCTYPE(None)(_earlier[0])()


_HANDLER = _Handler(_on_terminate)


@contextlib.contextmanager
def before_terminate(callback: Callable[[str], None]) -> Iterator[None]:
    """Has `callback` called if C++ terminates the process during the block.

    It gets the mangled name of the exception's type. The process aborts when it returns.
    """
    ours = ctypes.cast(_HANDLER, ctypes.c_void_p).value
    if (library := _library()) is None:
        yield
        return
    before = _set_handler(library, ours)
    _earlier[:] = _earlier or [before]
    _callbacks.append(callback)
    try:
        yield
    finally:
        _callbacks.remove(callback)
        if (current := _set_handler(library, before)) != ours:
            _set_handler(library, current)  # another library has set its own since
