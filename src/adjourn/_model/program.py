"""The record of the user's program, which the launcher builds and each rank runs."""

import string
from dataclasses import dataclass

SCRIPT, MODULE, EXECUTABLE = "script", "module", "executable"


@dataclass(frozen=True)
class Program:
    """A script, a module or an executable, as `kind` says, with its arguments."""

    kind: str
    target: str
    arguments: tuple[str, ...] = ()

    def for_rank(self, local_rank: int) -> "Program":
        """Returns the program with `${local_rank}` filled in in its arguments.

        As in torchrun, that also turns `$$` into `$`.
        """

        def fill(text: str) -> str:
            return string.Template(text).safe_substitute(local_rank=local_rank)

        return Program(self.kind, self.target, tuple(map(fill, self.arguments)))
