"""Our file descriptors in a process whose script may close them, and reuse their numbers."""

import fcntl
import os
import resource

_HIGH = 960  # `select` takes none above 1023


def high_copy(descriptor: int) -> int:
    """A duplicate with a number that the script's next files are unlikely to get."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH if limit > _HIGH + 32 else 3)


class Watched:
    """Remembers what a descriptor refers to."""

    def __init__(self, number: int) -> None:
        self.number, self._file = number, os.fstat(number)

    def is_lost(self) -> bool:
        try:
            return not os.path.samestat(os.fstat(self.number), self._file)
        except OSError as error:
            if error.errno is None:  # from one of the script's signal handlers
                raise
            return True
