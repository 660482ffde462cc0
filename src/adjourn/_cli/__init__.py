"""The `adjourn` command, which hands its arguments to the module of one subcommand.

Each subcommand is a module of this package with a `main(arguments)` that returns the exit status.
Only the chosen one is imported.
"""

import importlib
import os
import sys

from adjourn._model.cause import UsageError
from adjourn._os import console

_COMMANDS = {
    "run": "run a script on several ranks, as torchrun does",
    "as-torchrun": "run a tool that starts torchrun itself, with `adjourn run` in its place",
    "drill": "rehearse faults on your job, and tell whether it recovers exactly",
    "status": "list your jobs and what dead ones left, or look into one job",
    "report": "tell what has happened to a job, and where its time went",
    "reap": "end the processes that your dead jobs left",
    "check": "find lifecycle mistakes in source, without running it",
}


def _help() -> str:
    lines = [f"  {name:13}{text}" for name, text in _COMMANDS.items()]
    return "\n".join(["usage: adjourn COMMAND [--help] ...", "", *lines])


def main(arguments: list[str] | None = None) -> int:
    """Runs the command and returns its exit status: 2 for a `UsageError`, 141 for a broken pipe."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    try:
        if command in _COMMANDS:
            module = importlib.import_module(f"adjourn._cli.{command.replace('-', '_')}")
            return int(module.main(rest))
        if command == "--version":
            from importlib import metadata

            print(f"adjourn {metadata.version('adjourn')}")
        elif command in ("-h", "--help"):
            print(_help())
        else:
            problem = f"unknown command {command!r}" if command else "no command was given"
            raise UsageError(f"{problem}. Choose from {', '.join(_COMMANDS)}.")
    except UsageError as error:
        console.say(f"error: {error}")
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit would complain
        return 141
    return 0
