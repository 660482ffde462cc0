"""`adjourn drill`: tests whether a job recovers exactly from injected faults.

This file reads the command's flags, runs the `Rehearsal` of `adjourn._drill`, and prints its
result. The exit status is 0 if every recovery was exact, 1 if one was not, and 2 if the drill could
not be made.
"""

import argparse
import json
import math
import signal
import sys
from types import FrameType

from adjourn._cli import flags, run, values
from adjourn._cli.parser import Parser
from adjourn._drill import plan, scratch, screen
from adjourn._drill.rehearsal import DrillRequest, Rehearsal
from adjourn._model.cause import UsageError
from adjourn._os import console, threads

_STOPPING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
_FEWEST_STEPS, _MOST_STEPS = plan.FIRST + plan.LAST, 10_000
_FENCE_NOTICE = (
    "drill: your files stay as they are, and the common trackers are switched off. The network is "
    "not fenced, so what the script uploads or writes to a bucket by itself is real."
)


def _steps(text: str) -> int:
    if not _FEWEST_STEPS <= (count := int(values.positive(text))) <= _MOST_STEPS:
        raise argparse.ArgumentTypeError(f"expected {_FEWEST_STEPS} to {_MOST_STEPS}, not {text!r}")
    return count


def _parser() -> Parser:
    parser = Parser(
        prog="adjourn drill",
        usage="%(prog)s [--steps N] [--json] [--verbose] [flags of run] PROGRAM [ARGUMENT ...]",
        description="Runs the first steps of a job undisturbed and again with faults, and tells "
        "whether it recovered exactly. The job cannot change your files.",
        epilog="The status is 0 if every recovery was exact, 1 if one was not, and 2 if the drill "
        "could not be made. `adjourn run --help` lists the other flags.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--steps", type=_steps, default=30, metavar="N", help="how many updates (default: 30)")
    add("--json", action="store_true", help="print JSON")
    add("--verbose", action="store_true", help="show the job's own output too")
    return parser


def _request(own: argparse.Namespace, theirs: list[str], program: list[str]) -> DrillRequest:
    """Validates the arguments and builds the request. `theirs` are the flags of `adjourn run`."""
    if not program:
        raise UsageError("drill needs a program, as in: adjourn drill --nproc-per-node 2 train.py")
    given = flags.parse([*theirs, "--", *program[:1]])
    run.program(given)
    return DrillRequest(
        theirs,
        program,
        own.steps,
        has_standbys=not given.cold and given.start_method != "forkserver",
        longest_pause=(given.progress_timeout or math.inf) / 2,
        has_several_nodes=given.nnodes not in ("1", "1:1"),
        shows_output=own.verbose,
    )


def _on_signal(number: int, frame: FrameType | None) -> None:
    """Raises `SystemExit`, whose unwinding ends the job and removes the scratch folder."""
    for each in _STOPPING:
        signal.signal(each, signal.SIG_IGN)  # a second one must not cut the clean-up short
    sys.exit(128 + number)


def main(arguments: list[str]) -> int:
    words, program = flags.split(arguments, with_values=["--steps"])
    own, theirs = _parser().parse_known_args(words)
    for number in _STOPPING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _on_signal)
    try:
        request = _request(own, theirs, program)
        with scratch.made() as folder:
            rehearsal = Rehearsal(request, folder)
            console.say(_FENCE_NOTICE)
            result = rehearsal.run()
    except Exception as error:  # uncaught, it would give status 1, which means a wrong recovery
        reason = str(error) if isinstance(error, UsageError) else threads.describe("drill", error)
        if isinstance(error, OSError):
            reason = f"the drill's own files failed ({error}). Set TMPDIR to another folder."
        if own.json:
            print(json.dumps({"format": screen.FORMAT, "exact": None, "error": reason}))
        raise UsageError(reason) from None
    print(json.dumps(screen.as_json(result)) if own.json else screen.text(result, program[0]))
    return 0 if result.is_exact else 1
