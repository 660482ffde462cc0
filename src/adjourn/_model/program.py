"""What the ranks run."""

from dataclasses import dataclass

SCRIPT, MODULE, EXECUTABLE = "script", "module", "executable"


@dataclass(frozen=True)
class Program:
    kind: str
    target: str
    arguments: tuple[str, ...] = ()
