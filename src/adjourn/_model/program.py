"""What the ranks run."""

import string
from dataclasses import dataclass

SCRIPT, MODULE, EXECUTABLE = "script", "module", "executable"


@dataclass(frozen=True)
class Program:
    kind: str
    target: str
    arguments: tuple[str, ...] = ()

    def for_rank(self, local_rank: int) -> "Program":
        """With `${local_rank}` filled in. As in torchrun, that also turns `$$` into `$`."""

        def fill(text: str) -> str:
            return string.Template(text).safe_substitute(local_rank=local_rank)

        return Program(self.kind, self.target, tuple(map(fill, self.arguments)))
