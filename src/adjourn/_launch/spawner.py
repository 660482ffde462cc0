"""The launcher behind `spawn()`: one attempt for each call, until its caller has gone."""

import os
import queue
import signal
import socket
from typing import NoReturn

from adjourn._launch import environment, registry, spawn
from adjourn._launch.hub import Hub
from adjourn._launch.job import MODULE, Job, Program, Rendezvous
from adjourn._launch.log_layout import Environments
from adjourn._launch.membership import OneMachine
from adjourn._launch.pool import Pool
from adjourn._launch.starter import Starter
from adjourn._model import codec
from adjourn._model.cause import Cause
from adjourn._os import processes
from adjourn._os.channel import Channel, Message
from adjourn._os.threads import Task
from adjourn._torch import preload

FOLDER_VARIABLE = "ADJOURN_CALL"


class _ToCaller:
    """All ranks append to two files, which the caller follows."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.stdout, self.stderr = (os.path.join(folder, name) for name in spawn.STREAMS)

    def plan(self, environments: Environments) -> dict[int, tuple[str, str]]:
        for variables in environments.values():
            variables[FOLDER_VARIABLE] = self._folder
        return dict.fromkeys(environments, (self.stdout, self.stderr))

    def begin(self, environments: Environments) -> dict[int, tuple[str, str]]:
        file = os.open(self.stderr, os.O_WRONLY | os.O_APPEND)
        os.dup2(file, 2)
        os.close(file)
        return self.plan(environments)

    def end(self, cause: Cause | None) -> None:
        pass


def main(connection: socket.socket) -> NoReturn:
    connection.set_inheritable(False)
    os.chdir("/")
    program = Program(MODULE, "adjourn._launch.callee")
    job = Job(
        program,
        rendezvous=Rendezvous(run_id=f"spawn-{os.getpid()}"),
        shutdown_timeout=10,
        fork_server=processes.LINUX,
        for_caller=True,
    )
    hub = Hub([signal.SIGINT, signal.SIGTERM])
    os.environ.update(environment.for_job(job, True, os.environ))
    preload.load()
    folder = registry.create()
    pool = Pool(job, folder, hub)
    pool.start_keeper([connection, hub.bind(folder)])
    try:
        hub.serve()
        _serve(job, Channel(connection), folder, hub, pool)
    finally:
        pool.close()
    os._exit(0)


def _serve(job: Job, caller: Channel, folder: str, hub: Hub, pool: Pool) -> None:
    from adjourn._launch.attempt import Attempt

    calls: queue.SimpleQueue[Message | None] = queue.SimpleQueue()

    def listen() -> None:
        for message in caller:
            calls.put(message)
        calls.put(None)
        for _ in range(2):  # as two Ctrl-Cs would: nobody is left to wait for
            hub.put("signal", number=signal.SIGINT)

    Task(listen)
    membership, starter = OneMachine(job, hub), Starter(job, folder, pool)
    while not hub.signals:
        try:
            call = calls.get(timeout=0.5)
        except queue.Empty:
            continue
        if call is None:
            return
        pool.preload(["cloudpickle", *call["modules"]])
        seat = membership.first(call["ranks"])
        starter.start(seat, None, _ToCaller(call["folder"]))
        endings = Attempt(job, membership.with_store(seat), hub, starter, set()).run()
        caller.send("done", cause=codec.encode(endings[-1].cause))
