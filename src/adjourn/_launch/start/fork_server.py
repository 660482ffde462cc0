"""A process that has imported torch and done nothing else, from which ranks are forked."""

import contextlib
import importlib
import os
import sys
from typing import NoReturn

from adjourn._control.channel import Channel, Message
from adjourn._group import launcher_client as links
from adjourn._launch.config import Program
from adjourn._launch.script import run as script
from adjourn._launch.start import children
from adjourn._model import codec
from adjourn._torch import compiler, preload


def main(folder: str, order: Message) -> NoReturn:
    program = codec.decode(Program, order["program"])
    assert program
    preload.load()
    import adjourn._group.exits  # noqa: F401  (the guard, and all that it needs)

    _load(order["modules"])
    channel = Channel.connect(os.path.join(folder, links.SOCKET_NAME))
    channel.send("ready")
    children.become_rank(_next_rank(channel))
    preload.refresh()
    script.run(program)


def _load(modules: list[str]) -> None:
    with preload.frozen():
        for name in set(modules).difference(sys.modules):
            if name == compiler.MODULE:
                compiler.load()
            else:
                importlib.import_module(name)


def _next_rank(channel: Channel) -> Message:
    """Fork ranks until the launcher has gone. Returns in each of them, with its order."""
    with contextlib.closing(children.orders(channel)) as incoming:
        for order in incoming:
            _load(order["modules"])
            if children.fork(channel, order):
                return order
    os._exit(0)
