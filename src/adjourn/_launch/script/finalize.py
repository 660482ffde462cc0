"""What interpreter shutdown would do for the script, in a failed rank, which skips it."""

import gc
import inspect
import sys
import traceback
from collections.abc import Collection

from adjourn._os import debug, files, source_code


def close_files(error: BaseException | None, ours: Collection[int]) -> None:
    """Searching all objects for files would take a third of a restart, so we avoid it if we can."""
    if files.has_open_for_writing(apart_from=[0, 1, 2, *ours]):
        return files.close_unclosed()
    # There may still be a second wrapper around stdout, or one around a socket.
    trace = traceback.walk_tb(error.__traceback__ if error else None)
    namespaces = [vars(sys.modules["__main__"]), *(frame.f_locals for frame, _ in trace)]
    files.close_unclosed([value for names in namespaces for value in list(names.values())])


def run_destructors() -> None:
    """Those of the user's own classes, which often remove temporary files."""
    if not any(b"__del__" in text for text in source_code.texts.values()):
        return
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if _has_users_destructor(kind)}
    for each in [each for each in objects if type(each) in kinds]:
        try:
            each.__del__()
        except Exception:  # Python ignores these too
            debug.log("a destructor raised", exc_info=True)


def _has_users_destructor(kind: type) -> bool:
    code = getattr(inspect.getattr_static(kind, "__del__", None), "__code__", None)
    return code is not None and code.co_filename in source_code.texts
