"""Torch calls this as it is imported, through the entry point in `pyproject.toml`.

That is how a Python process behind a wrapper gets the guard. This module stands outside the package
so that a process which is not below `adjourn run` imports nothing else of adjourn.
"""

import os
import sys


def install() -> None:
    if "ADJOURN_RANK" not in os.environ:
        return
    try:
        from adjourn._launch.script import patched_init

        patched_init.install_below_rank()
    except Exception as error:  # or the import of torch would fail
        print(f"adjourn: note: this process is not watched ({error!r})", file=sys.stderr)
