"""Formats the findings of `adjourn check` as text, as JSON or as GitHub's annotations."""

import json
from pathlib import Path

from adjourn._check.findings import Finding, Problem


def shown(path: Path) -> str:
    """Returns a path for display: relative to the working directory if it lies below that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _printable(text: str) -> str:
    """Escapes unprintable characters. A file's name may hold any, and must still make one line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _sentence(finding: Finding) -> str:
    cell = f"in cell {finding.cell}, " if finding.cell else ""
    return f"{finding.code} {cell}{finding.message} {finding.advice}"


def _line(item: Finding | Problem, text: str) -> str:
    return _printable(f"{shown(item.path)}:{item.line}:{item.column}: {text}")


def problem_line(problem: Problem) -> str:
    return _line(problem, f"error: {problem.message}")


def as_text(findings: list[Finding]) -> list[str]:
    return [_line(each, _sentence(each)) for each in findings]


def as_json(findings: list[Finding]) -> list[str]:
    records = [
        {
            "path": shown(each.path),
            "cell": each.cell or None,
            "line": each.line,
            "column": each.column,
            "code": each.code,
            "message": each.message,
            "mend": each.advice,  # the released name of this field
            "fixable": bool(each.fix),
        }
        for each in findings
    ]
    return [json.dumps(records, indent=2)]


def _escape(text: str, special: str) -> str:
    """Percent-encodes the `special` characters, as GitHub's workflow commands require."""
    return _printable("".join(f"%{ord(each):02X}" if each in special else each for each in text))


def _annotation(finding: Finding) -> str:
    name = _escape(shown(finding.path), "%\r\n:,")
    # GitHub counts the lines of a notebook's JSON, not those of a cell.
    place = "" if finding.cell else f",line={finding.line},col={finding.column}"
    text = _escape(_sentence(finding), "%\r\n")
    return f"::error file={name}{place},title={finding.code}::{text}"


def as_github(findings: list[Finding]) -> list[str]:
    return [_annotation(each) for each in findings]


FORMATS = {"text": as_text, "json": as_json, "github": as_github}
