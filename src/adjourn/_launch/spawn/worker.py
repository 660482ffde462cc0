"""The program that each rank of `spawn()` runs.

It takes on the caller's working directory, `sys.path` and environment, and calls the function
inside `process_group()`. It leaves the result or the exception in the call's folder.
"""

import contextlib
import linecache
import os
import pickle
import sys

from adjourn._control.variables import CALL_VARIABLE
from adjourn._group import launcher_client
from adjourn._group.api import process_group
from adjourn._launch.spawn import api as spawn
from adjourn._model.cause import AdjournError

_SET_BY_LAUNCHER = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_", "ADJOURN_")


def _write(folder: str, name: str, thing: object) -> None:
    """Pickles `thing` into the file `NAME.RANK`, where the caller looks for it."""
    data = spawn.pickled(thing, "the result")
    with open(os.path.join(folder, f"{name}.{os.environ['RANK']}"), "wb") as file:
        file.write(data)


def main() -> None:
    launcher, folder = launcher_client.find(), os.environ[CALL_VARIABLE]
    assert launcher
    launcher.exits_quickly = True
    for stream in sys.stdout, sys.stderr:  # whole lines, since all ranks append to one file
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    with open(os.path.join(folder, spawn.CALL), "rb") as file:
        directory, sys.path[:], changes, cells, work = pickle.load(file)
    os.chdir(directory)
    linecache.cache.update(cells)
    for name, value in changes.items():
        if name.startswith(_SET_BY_LAUNCHER):
            continue
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    try:
        function, arguments, options = pickle.loads(work)
        with process_group(**options) as group:
            _write(folder, "result", function(group.rank, *arguments))
    except Exception as error:
        with contextlib.suppress(AdjournError, OSError):  # the caller still gets the cause
            _write(folder, "error", error)
        raise


if __name__ == "__main__":
    main()
