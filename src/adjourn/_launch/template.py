"""A process that has imported torch and done nothing else, from which ranks are forked."""

import builtins
import contextlib
import gc
import importlib
import os
import signal
import sys
from typing import Any, NoReturn

from adjourn._group import link as links
from adjourn._launch import (
    bootstrap,
    commands,
    leading,
    parenting,
    spares,
    standby,
    unchanged,
    warmth,
)
from adjourn._launch.job import Program
from adjourn._model import codec
from adjourn._os import console
from adjourn._os.channel import Channel, Message
from adjourn._torch import preload


def main(folder: str, order: Message) -> NoReturn:
    program = codec.decode(Program, order["program"])
    assert program
    try:
        preload.load(order["compiler"])
        import adjourn._group.exits  # noqa: F401  (the guard, and all that it needs)

        obstacle = preload.obstacle() or warmth.shadowing(bootstrap.first_path(program))
    except Exception as error:
        obstacle = f"importing torch ahead of the script raised {type(error).__name__}"
    order = _serve(folder, "ready", key=order["key"], obstacle=obstacle)
    _check_at_first_import(program)
    if order["restarts"]:
        _leave_standby(folder, program, order)
    bootstrap.run(program)


def _serve(
    folder: str, greeting: str, applied: dict[str, str] | None = None, **fields: Any
) -> Message:
    """Fork ranks until the launcher has gone. Returns in each of them, with its order."""
    # The collector would otherwise write to every object, and so copy every page, in each rank.
    gc.freeze()
    channel = Channel.connect(os.path.join(folder, links.SOCKET_NAME))
    channel.send(greeting, pid=os.getpid(), **fields)
    order = _next_rank(channel)
    if applied is None:
        parenting.become_rank(order)
    else:  # what the imports did to handlers and variables is part of the script's run
        changed = dict(order["environment"].items() - applied.items())
        parenting.take_place(changed, order["outputs"])
    preload.refresh()
    return order


def _next_rank(channel: Channel) -> Message:
    ready = spares.Spares()
    with contextlib.closing(parenting.orders(channel, lambda: ready.due)) as incoming:
        for order in incoming:
            if order is parenting.IDLE:
                if own_channel := ready.fork():
                    break
                continue
            for name in set(order["modules"]).difference(sys.modules):
                importlib.import_module(name)
                gc.freeze()
            if order["restarts"]:
                ready.replace(order)
            if spare := ready.hand_over(order):
                channel.send("started", key=order["key"], pid=spare.pid, start=spare.start)
            elif parenting.fork(channel, order):
                return order
        else:
            os._exit(0)
    ready.disown()
    return spares.wait_for_order(own_channel)


def _leave_standby(folder: str, program: Program, order: Message) -> None:
    imports = leading.imports(program, bootstrap.first_path(program))
    if all(module in sys.modules for module, _ in imports):
        return
    unchanged.install()
    bootstrap.set_stage(program)
    obstacle, read = standby.load(imports)
    if obstacle:
        if os.environ["LOCAL_RANK"] == "0" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            console.say(f"restarts will repeat the script's imports: {obstacle}")
        return
    gc.freeze()
    # Twice, so that the keeper adopts the standby and the script sees no child of ours.
    if child := os.fork():
        os.waitpid(child, 0)
        return
    if os.fork():
        os._exit(0)
    os.setsid()
    handlers = {n: signal.signal(n, lambda *_: None) for n in (*order["signals"], signal.SIGCHLD)}
    _serve(
        folder,
        "standby",
        order["environment"],
        slot=order["slot"],
        made_for=order["environment"],
        read=read,
    )
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)


def _check_at_first_import(program: Program) -> None:
    """Start again, cold, if code that we could not read changes what torch's import depends on."""
    real_import, environment, folder = builtins.__import__, dict(os.environ), os.getcwd()
    settings, pid = warmth.settings(environment), os.getpid()

    def checking_import(name: str, *args: Any, **kwargs: Any) -> Any:
        is_absolute = not (args[3] if len(args) > 3 else kwargs.get("level"))
        if (
            name.partition(".")[0] == "torch"
            and is_absolute
            and builtins.__import__ is checking_import
        ):
            builtins.__import__ = real_import
            changed = dict(warmth.settings(os.environ).items() ^ settings.items())
            if changed and os.getpid() == pid and (link := links.find()):
                link.send("cold", reason=f"{min(changed)} is set before torch is imported")
                console.flush()
                os.chdir(folder)
                command = commands.cold(program)
                os.execvpe(command[0], command, environment)
        return real_import(name, *args, **kwargs)

    builtins.__import__ = checking_import
