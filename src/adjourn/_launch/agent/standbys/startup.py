"""What the ranks have shown of how the script starts. The next standbys are made from this."""

import collections
import math
import os
import time
from dataclasses import dataclass, field

from adjourn._control import messages
from adjourn._control.variables import Caller
from adjourn._os.source_code import Stamp
from adjourn._torch.preload import CompilerSetting

_AFTER_INIT_SECONDS = 0.5  # for the first step
_WITHOUT_GROUP_SECONDS = 2.0
_UNSEEN_START_SECONDS = 60.0  # taken for a rank's start on a spare, which has seen none


@dataclass
class RankStartup:
    compiler: CompilerSetting | None = (
        None  # the circumstances in which it imported torch's compiler
    )
    route: tuple[Caller, ...] = ()  # to `adjourn.standby()`
    import_seconds: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    importing_since: float | None = None
    started_at: float = math.inf
    busy_until: float = math.inf  # the last sign that it was still starting
    has_opened: bool = False

    def seconds_importing(self, now: float) -> float:
        return sum(self.import_seconds.values()) + now - (self.importing_since or now)


class Startup:
    def __init__(self) -> None:
        self.ranks: list[RankStartup] = []  # by local rank
        self.longest = 0.0  # that any rank has needed to get under way
        self._is_over = False
        self._files: dict[str, Stamp] = {}

    def begin(self, count: int) -> list[str]:
        """A new attempt. Gives the user's files that have been edited since a rank read them."""
        self._is_over = False
        changed = [path for path, stamp in self._files.items() if stamp.has_changed()]
        for path in changed:
            del self._files[path]
        # A rank that was a standby has the compiler already, and so tells nothing new of it.
        known = [] if changed else [rank.compiler for rank in self.ranks]
        self.ranks = [RankStartup(compiler) for compiler in (known + [None] * count)[:count]]
        return [path for path in changed if os.path.exists(path)]

    def begin_as_spare(self, count: int) -> None:
        """No rank runs here, so standbys may start at once."""
        self.ranks = [RankStartup(busy_until=-math.inf) for _ in range(count)]
        self.longest = max(self.longest, _UNSEEN_START_SECONDS)

    def note(self, local_rank: int, message: object) -> None:
        rank, now = self.ranks[local_rank], time.monotonic()
        match message:
            case messages.Hello():
                rank.busy_until = now
            case messages.GroupOpened() if not rank.has_opened:
                rank.has_opened, rank.busy_until = True, now
            case messages.ImportsBegan():
                rank.importing_since = now
            case messages.ImportsEnded(seconds_by_module):
                rank.importing_since, rank.busy_until = None, now
                for module, seconds in seconds_by_module.items():
                    rank.import_seconds[module] += seconds
            case messages.CompilerImported(setting):
                rank.compiler = setting
            case messages.ReachedStandbyCall(route):
                # After a long set-up this is the first sign of life, and the start is not over yet.
                self._is_over, rank.busy_until, rank.route = False, now, route
            case messages.SourceRead(stamp):
                self._files.setdefault(stamp.path, stamp)

    def is_over(self) -> bool:
        """Whether the attempt is under way."""
        now = time.monotonic()
        is_over = all(
            rank.importing_since is None
            and now - rank.busy_until
            > (_AFTER_INIT_SECONDS if rank.has_opened else _WITHOUT_GROUP_SECONDS)
            for rank in self.ranks
        )
        if is_over and not self._is_over:
            self._is_over = True
            self.longest = max(self.longest, *(now - rank.started_at for rank in self.ranks))
        return is_over

    def seconds_of_work(self) -> float:
        """For how long the attempt has run, without the time that its slowest rank imported."""
        now = time.monotonic()
        spans = (now - rank.started_at - rank.seconds_importing(now) for rank in self.ranks)
        return max(min(spans), 0.0)
