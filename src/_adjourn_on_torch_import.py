"""The hook that torch calls as it is imported, through the entry point in `pyproject.toml`.

It runs in every process that imports torch where adjourn is installed. That is how a Python process
behind a wrapper, such as a shell script that is run as a rank, gets the guard, and how `adjourn
as-torchrun` finds a tool's torchrun. This module stands outside the package so that any other
process imports nothing else of adjourn.
"""

import os
import sys


def install() -> None:
    """Patches this process if it descends from `adjourn as-torchrun` or from a rank."""
    try:
        if "ADJOURN_AS_TORCHRUN" in os.environ:
            from adjourn._cli import as_torchrun

            as_torchrun.take_over()
        elif "ADJOURN_RANK" in os.environ:
            from adjourn._launch.script import patched_init

            patched_init.install_below_rank()
    except Exception as error:  # or the import of torch would fail
        print(f"adjourn: note: this process is not watched ({error!r})", file=sys.stderr)
