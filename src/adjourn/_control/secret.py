"""Finds the secret that this user's processes on several machines may have in common.

It is the value of `ADJOURN_SECRET`, or else the contents of a private file in the user's home,
which is made on first use. A launcher of a job on several nodes reads it, and so does a rank that
has no launcher. A job on one node has a random secret instead.
"""

import contextlib
import functools
import os
import secrets
import tempfile
from dataclasses import dataclass

from adjourn._control.variables import SECRET_VARIABLE
from adjourn._os import console, debug, threads
from adjourn._os.seal import Seal

FILE = "~/.config/adjourn/secret"
HOW_TO_SHARE = f"Set {SECRET_VARIABLE} to the same random text on all nodes"

_FILE_SECONDS = 10.0
_MAX_BYTES = 1 << 16


@dataclass(frozen=True)
class Secret:
    """This user's secret on this machine."""

    seal: Seal  # random if there is no secret, so that nobody shares it
    is_found: bool
    is_required: bool = False  # the user has set it, so the job must not run without it


def _create(path: str) -> None:
    """Creates the file, unless another process does so first. Nobody ever sees a part of it."""
    os.makedirs(folder := os.path.dirname(path), mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):  # the other process's secret holds
            os.link(draft.name, path)


def _read_file() -> bytes:
    if not os.path.isabs(path := os.path.expanduser(FILE)):
        return b""  # this user has no home
    if not os.path.exists(path):
        _create(path)
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_mode & 0o077:
            console.say(
                f"warning: other users may read the secret in {path}. "
                "Remove that file while no job runs, and adjourn makes a new one."
            )
        return file.read(_MAX_BYTES).strip()


@functools.cache
def find() -> Secret:
    """Returns the secret. A home that is missing, read-only or hung gives none, and no error."""
    if given := os.fsencode(os.environ.get(SECRET_VARIABLE, "")).strip():
        return Secret(Seal.of_secret(given), is_found=True, is_required=True)
    try:
        if stored := threads.bounded(_read_file, _FILE_SECONDS):
            return Secret(Seal.of_secret(stored), is_found=True)
    except OSError as error:
        debug.log("there is no secret in %s: %s", FILE, error)
    return Secret(Seal.random(), is_found=False)
