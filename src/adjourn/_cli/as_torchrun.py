"""`adjourn as-torchrun`: runs a tool, with `adjourn run` in place of the torchrun that it starts.

`main` runs in the command's own process: it stores our flags in the environment and execs the tool.
The rest runs in the tool's processes. Tools start torchrun as a command, as a module, or by calling
it. All three import torch first, which calls `take_over` through our entry point, so nothing on the
PATH has to change.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from adjourn._cli import flags, run
from adjourn._control import variables
from adjourn._launch.config import run_command
from adjourn._launch.script import import_hooks
from adjourn._model import codec
from adjourn._model.cause import UsageError
from adjourn._os import threads
from adjourn._torch import patch

_MODULE = "torch.distributed.run"
_USAGE = """usage: adjourn as-torchrun [flags] COMMAND [ARGUMENT ...]

Runs a tool that starts torchrun itself, such as `trl sft` or `llamafactory-cli train`, and puts
`adjourn run` in torchrun's place. The flags are those of `adjourn run`, and override the tool's."""


def main(arguments: list[str]) -> int:
    ours, command = flags.split(arguments)
    if {"-h", "--help"} & {*ours}:
        print(_USAGE)
        return 0
    if not command:
        raise UsageError("as-torchrun needs a command, as in: adjourn as-torchrun --keep trl sft")
    given = flags.parse(arguments)
    if not shutil.which(command[0]):
        raise UsageError(f"{command[0]!r} is not an executable on PATH. Check the name.")
    os.environ[variables.AS_TORCHRUN_VARIABLE] = json.dumps(ours)
    # If the tool starts no torchrun after all, this lets its trainer say that it is not kept.
    if keep := run.keep_config(given):
        os.environ[variables.KEEP_VARIABLE] = codec.encode(keep)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # or the tool inherits Python's SIG_IGN
    os.execvp(command[0], command)


def take_over() -> None:
    """Replaces torchrun in a process of the tool. Called while that process imports torch.

    If the process is torchrun itself, it execs `adjourn run`. Any other process gets patches for a
    later call of `torch.distributed.run.run`, and for `--keep`.
    """
    is_module = sys.argv[0] == "-m" and _MODULE in sys.orig_argv
    if is_module or os.path.basename(sys.argv[0]) == "torchrun":
        command, environment = _launcher(sys.argv[1:])
        os.execve(command[0], command, environment)
    patch.after_import(_MODULE, lambda module: patch.wrap(module, "run", _run))
    import_hooks.install_keep()


def _launcher(words: list[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the command and the environment of the `adjourn run` for these torchrun arguments.

    The user's flags come after the tool's, and so override them. The environment lacks
    `ADJOURN_AS_TORCHRUN`, so that the launcher and its ranks are not taken over in turn.
    """
    environment = dict(os.environ)
    ours = json.loads(environment.pop(variables.AS_TORCHRUN_VARIABLE))
    theirs, program = flags.split(words)
    return run_command([*theirs, *ours, "--", *program]), environment


def _run(own: Callable[[Any], None], given: Any) -> None:
    """Replaces `torch.distributed.run.run`, which Accelerate calls with the flags already parsed.

    It turns the values that differ from torchrun's defaults back into flags, runs `adjourn run` as
    a child, and raises `SystemExit` if that fails.
    """
    usual = vars(sys.modules[_MODULE].get_args_parser().parse_args(["script"]))
    words = [
        f"--{name}" if value is True else f"--{name}={_text(value)}"
        for name, value in vars(given).items()
        if value not in (usual.get(name, value), None, False) and "training_script" not in name
    ]
    program = [str(given.training_script), *given.training_script_args]
    command, environment = _launcher([*words, "--", *program])
    with subprocess.Popen(command, env=environment) as launcher:
        # The terminal sends Ctrl-C to the launcher too, and it alone should answer.
        handlers = {signal.SIGINT: lambda *_: None, signal.SIGTERM: lambda *_: launcher.terminate()}
        handlers = handlers if threads.in_main_thread() else {}  # only that thread may set any
        before = {number: signal.signal(number, each) for number, each in handlers.items()}
        status = launcher.wait()
    for number, each in before.items():
        signal.signal(number, each)
    if status:
        sys.exit(status if status > 0 else 128 - status)


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
