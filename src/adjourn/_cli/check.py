"""`adjourn check`: finds lifecycle mistakes in source code, without running it.

This file reads the command's flags and prints the result. The analysis is in `adjourn._check`.
"""

import argparse
import sys

from adjourn._check import engine, output
from adjourn._check.findings import CheckError, Problem, Unreadable
from adjourn._check.fixes import rewrite
from adjourn._check.inputs import walk
from adjourn._check.inputs.settings import Settings, expand
from adjourn._cli.parser import Parser
from adjourn._model.cause import UsageError
from adjourn._os import console


def _parser() -> Parser:
    parser = Parser(
        prog="adjourn check",
        description="Find mistakes in how process groups begin and end.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="files and folders (default: this folder)")
    add("--select", action="append", metavar="CODES", help="only these rules, as in ADJ001,ADJ005")
    add("--ignore", action="append", metavar="CODES", help="not these rules")
    add("--output-format", "--format", choices=list(output.FORMATS), default="text")
    add("--fix", action="store_true", help="make the changes that are safe")
    add("--diff", action="store_true", help="print those changes, and write nothing")
    return parser


def _codes(values: list[str] | None, flag: str) -> frozenset[str]:
    """Returns the rule codes that `--select` or `--ignore` names, over all uses of that flag."""
    return expand([code for value in values or () for code in value.strip(", ").split(",")], flag)


def _write(lines: list[str]) -> None:
    """Prints lines, and escapes the characters that the encoding of stdout lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def _apply_fixes(outcome: engine.CheckResult, only_show: bool, problems: list[Problem]) -> int:
    """Fixes each file that has a safe fix, or prints its diff, and returns the number of files.

    A file that cannot be fixed is added to `problems`.
    """
    count = 0
    for source in outcome.sources:
        insertions = [
            edit for each in outcome.findings if each.path == source.path for edit in each.fix
        ]
        if not insertions:
            continue
        try:
            new = rewrite.apply(source, insertions)
            if only_show:
                sys.stdout.buffer.write(rewrite.diff(source, new, output.shown(source.path)))
            else:
                rewrite.write(source, new)
            count += 1
        except Unreadable as error:
            problems.append(error.at(source.path))
    return count


def _run(options: argparse.Namespace) -> int:
    """Returns 2 if a file could not be checked or fixed, or else 1 if there are findings, or 0."""
    select = _codes(options.select, "--select") if options.select else None
    settings = Settings(select, _codes(options.ignore, "--ignore"))
    problems: list[Problem] = []
    paths = walk.find(options.paths or ["."], settings, problems)
    if not paths:
        console.say("no Python files or notebooks were found. Name them, if they are ignored.")
    outcome = engine.check(paths, settings)
    if options.diff:
        _apply_fixes(outcome, True, problems)
    elif options.fix and (count := _apply_fixes(outcome, False, problems)):
        console.say(f"fixed {count} {'file' if count == 1 else 'files'}")
        outcome = engine.check(paths, settings)
    lines = output.FORMATS[options.output_format](outcome.findings)
    _write([] if options.diff else lines)
    problems += outcome.problems
    for problem in sorted(problems):
        print(output.problem_line(problem), file=sys.stderr)
    if options.diff and (left := sum(not each.fix for each in outcome.findings)):
        console.say(f"findings without a safe fix: {left}. Run without --diff to see them.")
    return 2 if problems else int(bool(outcome.findings))


def main(arguments: list[str]) -> int:
    try:
        return _run(_parser().parse_intermixed_args(arguments))
    except CheckError as error:
        raise UsageError(str(error)) from error
