"""The debug log. With `ADJOURN_DEBUG=FILE`, every process of a job appends to that file.

The file is opened as this module is imported. Any thread may call `log`, which does nothing without
the variable.
"""

import logging
import os
import socket
import sys

from adjourn._model.render import printable
from adjourn._os import internals

VARIABLE = "ADJOURN_DEBUG"

# Not from `getLogger`: the script's own logging settings must neither show nor silence our lines.
_logger = logging.Logger("adjourn", logging.DEBUG)
_logger.disabled = True
log = _logger.debug


class _LineFormatter(logging.Formatter):
    """Adds the rank to a line, and makes it printable."""

    def format(self, record: logging.LogRecord) -> str:
        internals.unlist_thread()  # making the record has listed our thread in `threading`
        record.rank = os.environ.get("RANK", "-")
        return printable(super().format(record))


def _open(path: str) -> None:
    try:
        handler = logging.FileHandler(path, encoding="utf-8")
    except OSError as error:
        del os.environ[VARIABLE]  # or each process below this one would warn again
        problem = f"{VARIABLE} names {path}, which cannot be written ({error.strerror})"
        print(printable(f"adjourn: warning: {problem}. Name another file."), file=sys.stderr)
        return
    os.environ[VARIABLE] = handler.baseFilename  # absolute, for processes in other folders
    host = socket.gethostname().replace("%", "%%")
    layout = f"%(asctime)s {host} pid %(process)d rank %(rank)s %(module)s: %(message)s"
    handler.setFormatter(_LineFormatter(layout))
    _logger.addHandler(handler)
    _logger.disabled = False


if os.environ.get(VARIABLE):
    _open(os.environ[VARIABLE])
