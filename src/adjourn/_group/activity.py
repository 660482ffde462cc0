"""Tells the launcher of this rank's progress, and of where its time goes.

From these reports the launchers find stragglers, and jobs in which no rank makes progress. The
watchdog thread takes the samples and sends the reports. The owner opens and closes the reporter,
and the thread that listens to the launcher calls `measure_idle` and `examine_steps`.
"""

import collections
import math
import random
import time
from collections.abc import Callable

from adjourn._group.launcher_client import LauncherClient
from adjourn._model.stragglers import REPORT_SECONDS, Activity, StepsReply, Tally
from adjourn._os import clock, errors, threads
from adjourn._torch.progress import Progress, Sampler
from adjourn._torch.wait_detector import WaitDetector

# The range of the pause between samples. A fixed one might keep hitting one part of a step.
_PAUSE_SECONDS = 0.09, 0.16
_on_error = threads.warn("the watch on progress", "stragglers and hangs of all ranks go unnoticed")


class ActivityReporter:
    """Samples the owner's stack, and sends the launcher a tally every `REPORT_SECONDS`.

    It must be made on the owner, whose CPU clock it reads. It does nothing without a launcher.
    """

    def __init__(
        self, launcher: LauncherClient | None, generation: int, detector: WaitDetector
    ) -> None:
        self._launcher, self._generation, self._detector = launcher, generation, detector
        self._progress, self._sampler = Progress(detector), Sampler(detector)
        self._cpu_clock, self._random = threads.cpu_clock(), random.Random()
        self._is_open = False
        self._last = Tally()  # the clocks and the count of collectives at the last message
        self._places: collections.Counter[str] = collections.Counter()
        self._waiting = 0
        self.sample_at = math.inf

    def _try_or_close(self, work: Callable[[], object]) -> None:
        """Runs `work`. An error in it turns the reports off with a warning, and the job goes on."""
        try:
            work()
        except Exception as error:
            if threads.in_main_thread() and errors.is_from_signal_handler(error):
                raise
            self._is_open, self.sample_at = False, math.inf
            if self._launcher:  # or `--progress-timeout` would go on timing this rank
                self._launcher.send_if_room(Activity(self._generation, idle=None))
            _on_error(error)

    def open(self) -> None:
        """Starts the reports, once torch's init has returned."""
        if self._launcher and self._detector.has_recorder:
            self._progress.reset_idle()
            self._is_open = True
            self._try_or_close(self._report)

    def close(self) -> None:
        """Sends the last report, which tells the launcher to stop timing this rank.

        Call it before reporting a failure. That may follow the first step so closely that no report
        has told of the step yet.
        """

        def report_last() -> None:
            self._progress.poll_last()
            self._send(None, Tally())

        if self._is_open:
            self._is_open, self.sample_at = False, math.inf
            self._try_or_close(report_last)

    def tick(self) -> None:
        """Reports if that is due. The watchdog calls it just after it has measured the wait."""
        if self._is_open:
            self._try_or_close(self._update)

    def sample(self) -> None:
        """Takes one sample of the owner. The watchdog calls it once `sample_at` has come."""
        self.sample_at = math.inf
        if self._is_open:
            self._try_or_close(self._sample)

    def record_debugger(self) -> None:
        """Records that some rank is at a debugger's prompt, so no time until now counts as idle."""
        self._progress.reset_idle()

    def measure_idle(self) -> float | None:
        """Returns the seconds since this rank's last progress, or None if the reports are off.

        Call it just after taking a status, which refreshes the counts of collectives. It does not
        rely on the watchdog's last look, since the watchdog may be waiting for the store.
        """
        if self._is_open:
            self._try_or_close(self._progress.update)
        return self._progress.idle if self._is_open else None

    def examine_steps(self, seconds: float) -> StepsReply:
        """Returns what the flight recorder shows of the steps in the last `seconds`."""
        replies = [StepsReply()]
        if self._is_open:
            self._try_or_close(lambda: replies.append(self._progress.examine_steps(seconds)))
        return replies[-1]

    def _update(self) -> None:
        self._progress.update()
        is_first_step = self._progress.has_stepped and self.sample_at == math.inf
        if is_first_step:
            self.sample_at = clock.now()
        if is_first_step or time.perf_counter() >= self._last.seconds + REPORT_SECONDS:
            self._report()

    def _sample(self) -> None:
        self.sample_at = clock.now() + self._random.uniform(*_PAUSE_SECONDS)
        if sample := self._sampler.take():
            self._waiting += sample.is_waiting
            self._places[sample.place] += 1

    def _report(self) -> None:
        last, places, waiting = self._last, self._places, self._waiting
        self._places, self._waiting = collections.Counter(), 0
        self._last = now = Tally(
            time.perf_counter(),
            collectives=self._progress.collectives,
            on_core=self._cpu_clock(),
            without_core=threads.seconds_without_core(self._sampler.native_id),
        )
        tally = Tally(
            now.seconds - last.seconds,
            places.total(),
            waiting,
            now.collectives - last.collectives,
            now.on_core - last.on_core,
            now.without_core - last.without_core,
            {place: count for place, count in places.items() if place},
        )
        self._send(self._progress.idle, tally if tally.samples else Tally())

    def _send(self, idle: float | None, tally: Tally) -> None:
        assert self._launcher
        known = self._progress.has_stepped, self._progress.is_uncounted
        self._launcher.send_if_room(Activity(self._generation, idle, *known, tally))
