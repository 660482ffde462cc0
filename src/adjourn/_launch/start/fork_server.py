"""A process that has imported torch and done nothing else, from which ranks are forked."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterable
from typing import NoReturn

from adjourn._control import variables
from adjourn._control.channel import Channel
from adjourn._control.messages import ForkServerReady, StartForkServer, StartRank
from adjourn._launch.script import run as script
from adjourn._launch.start import children
from adjourn._torch import preload


def main(folder: str, request: StartForkServer) -> NoReturn:
    preload.load_torch()
    _load([*preload.OURS, *request.modules])
    channel = Channel.connect(variables.socket_path(folder), StartRank)
    channel.send(ForkServerReady())
    start = _next_rank(channel)
    children.become_rank(start)
    preload.refresh()
    script.run(request.program.for_rank(start.spec.local_rank))


def _load(modules: Iterable[str]) -> None:
    with preload.frozen():
        for name in [each for each in modules if each not in sys.modules]:
            if name == preload.COMPILER:
                preload.load_compiler()
            else:
                importlib.import_module(name)


def _next_rank(channel: Channel) -> StartRank:
    """Fork ranks until the launcher has gone. Returns in each of them, with its request."""
    with contextlib.closing(children.requests(channel)) as requests:
        for request in requests:
            assert isinstance(request, StartRank)
            _load(request.modules)
            if children.fork(channel, request.key):
                return request
    os._exit(0)
