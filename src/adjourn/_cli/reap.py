"""`adjourn reap`: ends the processes that this user's dead jobs left on this machine.

It finds them through `_launch/registry.py`, and does not import torch.
"""

import functools

from adjourn._cli import status
from adjourn._cli.parser import Parser
from adjourn._launch import registry
from adjourn._launch.start.keeper import GRACE_SECONDS
from adjourn._model.render import printable
from adjourn._os import processes


def main(arguments: list[str]) -> int:
    """Returns 1 if a process could not be ended, or else 0."""
    parser = Parser(prog="adjourn reap")
    parser.add_argument("--dry-run", action="store_true", help="only list what would be ended")
    dry_run = parser.parse_args(arguments).dry_run
    entries = registry.find_jobs()
    status.warn_of_unreadable(entries)
    dead = [entry for entry in entries if entry.record and not entry.alive]
    failed = False
    for entry in dead:
        assert entry.record
        survivors = []
        if not dry_run:
            known = {member.process for member in entry.members}
            find = functools.partial(registry.still_there, entry.folder, known)
            survivors = processes.end_all(find, GRACE_SECONDS)
            if not survivors:
                registry.remove(entry.folder)
        for member in entry.members:
            outcome = "could not end" if member.process in survivors else "ended"
            what = f"{member.process.pid} ({member.name}, {status.memory([member])})"
            job = f"job {entry.record.launcher.pid}: {status.command(entry)}"
            print(printable(f"{'would end' if dry_run else outcome} {what} of {job}"))
        failed |= bool(survivors)
    if not any(entry.members for entry in dead):
        print("Nothing is left over.")
    return int(failed)
