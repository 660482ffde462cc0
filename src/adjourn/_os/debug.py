"""The debug log. With `ADJOURN_DEBUG=FILE`, every process of a job appends to that file.

The file is opened as this module is imported. Any thread may call `log`, which does nothing without
the variable. It does not use `logging`, whose records would list our threads in `threading`, and
whose settings are the script's.
"""

import os
import socket
import sys
import traceback
from datetime import datetime
from typing import BinaryIO

from adjourn._model.render import printable
from adjourn._os import internals
from adjourn._os.errors import is_from_signal_handler

VARIABLE = "ADJOURN_DEBUG"


def log(text: str, *values: object, exc_info: bool = False) -> None:
    """Appends `text % values`, and with `exc_info` the traceback of the current exception."""
    if _file is None:
        return
    try:
        module = internals.frame(1).f_globals.get("__name__", "").rpartition(".")[2]
        who = f"{socket.gethostname()} pid {os.getpid()} rank {os.environ.get('RANK', '-')}"
        line = f"{datetime.now().isoformat(' ', 'milliseconds')} {who} {module}: "
        line += text % values if values else text
        line += f"\n{traceback.format_exc().rstrip()}" if exc_info else ""
        _file.write(f"{printable(line)}\n".encode(errors="backslashreplace"))
    except Exception as error:  # a full disk, or a value that cannot be shown, costs only this line
        if is_from_signal_handler(error):
            raise


def _open(path: str) -> BinaryIO | None:
    try:
        file = open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))
    except OSError as error:
        del os.environ[VARIABLE]  # or each process below this one would warn again
        problem = f"{VARIABLE} names {path}, which cannot be written ({error.strerror})"
        print(printable(f"adjourn: warning: {problem}. Name another file."), file=sys.stderr)
        return None
    os.environ[VARIABLE] = os.path.abspath(path)  # for processes in other folders
    return file


_file = _open(os.environ[VARIABLE]) if os.environ.get(VARIABLE) else None
