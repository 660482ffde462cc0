"""A process that has imported torch and done nothing else, from which ranks are forked."""

import builtins
import gc
import importlib
import os
import sys
from typing import Any, NoReturn

from adjourn._group import link as links
from adjourn._launch import bootstrap, commands, parenting, warmth
from adjourn._launch.job import Program
from adjourn._model import codec
from adjourn._os.channel import Channel, Message
from adjourn._torch import preload


def main(folder: str, order: Message) -> NoReturn:
    program = codec.decode(Program, order["program"])
    assert program
    channel = Channel.connect(os.path.join(folder, links.SOCKET_NAME))
    try:
        preload.load(order["compiler"])
        import adjourn._group.exits  # noqa: F401  (the guard, and all that it needs)

        obstacle = preload.obstacle() or warmth.shadowing(bootstrap.first_path(program))
    except Exception as error:
        obstacle = f"importing torch ahead of the script raised {type(error).__name__}"
    # The collector would otherwise write to every object, and so copy every page, in each rank.
    gc.freeze()
    channel.send("ready", key=order["key"], obstacle=obstacle)
    settings = warmth.settings(os.environ)
    incoming = parenting.orders(channel)
    for order in incoming:
        for name in set(order["modules"]).difference(sys.modules):
            importlib.import_module(name)
            gc.freeze()
        if parenting.fork(channel, order):
            incoming.close()
            parenting.become_rank(order)
            preload.refresh()
            _check_at_first_import(program, settings)
            bootstrap.run(program)
    os._exit(0)


def _check_at_first_import(program: Program, settings: dict[str, str]) -> None:
    """Start again, cold, if code that we could not read changes what torch's import depends on."""
    real_import, environment, folder, pid = (
        builtins.__import__,
        dict(os.environ),
        os.getcwd(),
        os.getpid(),
    )

    def checking_import(name: str, *args: Any, **kwargs: Any) -> Any:
        is_absolute = not (args[3] if len(args) > 3 else kwargs.get("level"))
        if (
            name.partition(".")[0] == "torch"
            and is_absolute
            and builtins.__import__ is checking_import
        ):
            builtins.__import__ = real_import
            changed = dict(warmth.settings(os.environ).items() ^ settings.items())
            link = links.find()
            if changed and link and os.getpid() == pid:
                link.send("cold", reason=f"{min(changed)} is set before torch is imported")
                sys.stdout.flush()
                os.chdir(folder)
                command = commands.cold(program)
                os.execvpe(command[0], command, environment)
        return real_import(name, *args, **kwargs)

    builtins.__import__ = checking_import
