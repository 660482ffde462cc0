"""The event loop of a spare node, which has standbys and no ranks."""

from adjourn._launch import registry
from adjourn._launch.agent.output import Outputs
from adjourn._launch.agent.starter import Starter
from adjourn._launch.config import Job
from adjourn._launch.event_queue import Disconnected, EventQueue
from adjourn._launch.nodes.assignment import Assignment
from adjourn._torch.preload import CompilerSetting

_TICK_SECONDS = 0.02


class StandingBy:
    def __init__(
        self, job: Job, folder: str, events: EventQueue, starter: Starter, logs: Outputs
    ) -> None:
        self._job, self._folder, self._events = job, folder, events
        self._starter, self._logs = starter, logs
        self._is_spare = False

    def compiler(self) -> CompilerSetting | None:
        return next((rank.compiler for rank in self._starter.startup.ranks), None)

    def stand_by(self, guess: Assignment | None, compiler: CompilerSetting | None) -> None:
        if self._is_spare != (guess is not None):
            self._is_spare = guess is not None
            registry.mark_as_spare(self._folder, self._is_spare)
            if guess and not self._job.cold:
                self._starter.start_as_spare(guess, self._logs)
        if guess is None:
            return
        for rank in self._starter.startup.ranks:
            rank.compiler = compiler
        if event := self._events.get(_TICK_SECONDS):
            message, channel = event
            if not self._starter.is_forged(event):
                self._starter.on_event(event)
            if isinstance(message, Disconnected) and channel:
                channel.close()
        self._starter.tick()
