"""The launcher process behind `spawn()`.

The caller starts it once, and sends it each call over a socket. It runs one attempt for each call,
with no restarts, and answers with the cause of its failure, if any. It imports torch only once, and
on Linux the ranks are forked. It exits when the caller has gone.
"""

import contextlib
import os
import queue
import signal
import socket
from typing import NoReturn

from adjourn._control.channel import Channel
from adjourn._control.messages import SpawnCall, SpawnCallEnded
from adjourn._control.variables import CALL_VARIABLE
from adjourn._launch import registry
from adjourn._launch.agent import environment
from adjourn._launch.agent.attempt import AttemptLoop
from adjourn._launch.agent.failures import ExitDiagnosis
from adjourn._launch.agent.kept_state import KeptState
from adjourn._launch.agent.output import Environments
from adjourn._launch.agent.starter import Starter
from adjourn._launch.config import Job, Rendezvous
from adjourn._launch.event_queue import EventQueue, Signal
from adjourn._launch.nodes import silent_callers
from adjourn._launch.nodes.health import Health
from adjourn._launch.nodes.single_node import SingleNode
from adjourn._launch.reporting import EventLog
from adjourn._launch.spawn import api as spawn
from adjourn._launch.start.keeper_client import KeeperClient
from adjourn._model.cause import Cause
from adjourn._model.codec import Message
from adjourn._model.program import MODULE, Program
from adjourn._os import console, processes, sync, threads
from adjourn._torch import preload


class _ToCaller:
    """The `Outputs` of one call. All ranks append to two files, which the caller follows."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.stdout, self.stderr = (os.path.join(folder, name) for name in spawn.STREAMS)

    def plan(self, environments: Environments) -> dict[int, tuple[str, str]]:
        for variables in environments.values():
            variables[CALL_VARIABLE] = self._folder
        return dict.fromkeys(environments, (self.stdout, self.stderr))

    def begin(self, environments: Environments) -> dict[int, tuple[str, str]]:
        """Also sends the launcher's own stderr to this call's file."""
        file = os.open(self.stderr, os.O_WRONLY | os.O_APPEND)
        os.dup2(file, 2)
        os.close(file)
        return self.plan(environments)

    def end(self, cause: Cause | None) -> None:
        pass


def main(connection: socket.socket) -> NoReturn:
    """Starts the keeper, serves the caller on `connection`, and exits."""
    connection.set_inheritable(False)
    os.chdir("/")
    program = Program(MODULE, "adjourn._launch.spawn.worker")
    job = Job(
        program,
        rendezvous=Rendezvous(run_id=f"spawn-{os.getpid()}"),
        shutdown_timeout=10,
        fork_server=processes.LINUX,
        for_caller=True,
    )
    events = EventQueue([signal.SIGINT, signal.SIGTERM])
    os.environ.update(environment.for_job(job, True, os.environ))
    preload.load_torch()
    folder = registry.create()
    keeper = KeeperClient(job, folder, events)
    keeper.start_keeper([connection, events.bind(folder)])
    try:
        events.serve()
        silent_callers.watch()
        _serve(job, Channel(connection, SpawnCall), folder, events, keeper)
    finally:
        keeper.close()
    os._exit(0)


def _serve(
    job: Job, caller: Channel, folder: str, events: EventQueue, keeper: KeeperClient
) -> None:
    """Runs an attempt for each of the caller's calls, until it hangs up or a signal comes."""
    calls: sync.Queue[Message | None] = sync.Queue()

    def listen() -> None:
        try:
            for message in caller:
                calls.put(message)
        finally:
            calls.put(None)
        for _ in range(2):  # as two Ctrl-Cs would: nobody is left to wait for
            events.put(Signal(signal.SIGINT))

    threads.background(listen, events.fail)
    membership = SingleNode(job, events, EventLog(job), Health(job))
    starter = Starter(job, folder, keeper)
    while not events.signals:
        try:
            call = calls.get(timeout=0.5)
        except queue.Empty:
            continue
        if not isinstance(call, SpawnCall):
            return
        keeper.preload(["cloudpickle", *call.modules])
        assignment = membership.first(call.ranks)
        starter.start(assignment, None, _ToCaller(call.folder))
        assignment, diagnosis = membership.with_store(assignment), ExitDiagnosis(starter.ranks)
        with contextlib.closing(KeptState()) as kept:
            log = EventLog(job)  # a new one, so that each call prints its failure in full
            results = AttemptLoop(job, assignment, events, starter, diagnosis, log, kept).run()
            if results[-1].cause:
                for problem in kept.write_folders(events.signals):
                    console.say(problem)
            else:
                kept.finish()
        caller.send(SpawnCallEnded(results[-1].cause))
