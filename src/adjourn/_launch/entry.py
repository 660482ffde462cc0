"""The first code of each new interpreter that adjourn starts: `python -u entry.py KIND TARGET ...`.

For a rank or a standby, KIND is the kind of the user's program and TARGET is its name. For one of
the helper processes in `_SERVERS`, TARGET is the descriptor of a socket to its parent.

This file is run by its path, and imports adjourn from its own folder, so that it also works in an
interpreter where adjourn is not installed.
"""

import importlib.util
import os
import sys

_SERVERS = {
    "keeper": "adjourn._launch.start.keeper",
    "spawner": "adjourn._launch.spawn.launcher",
    "supervisor": "adjourn._launch.start.shell_command",
}


def main() -> None:
    plain = set(sys.modules)
    here = os.path.dirname(os.path.realpath(__file__))
    if sys.path and os.path.realpath(sys.path[0]) == here:
        del sys.path[0]
    origin = os.path.join(os.path.dirname(here), "__init__.py")
    spec = importlib.util.spec_from_file_location("adjourn", origin)
    assert spec and spec.loader
    sys.modules["adjourn"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)

    kind, target, *arguments = sys.argv[1:]
    if kind in _SERVERS:
        import socket

        module = importlib.import_module(_SERVERS[kind])
        module.main(socket.socket(fileno=int(target)), *arguments)
    else:
        from adjourn._launch.script import run as script
        from adjourn._model.program import Program

        script.run(Program(kind, target, tuple(arguments)), sys.modules.keys() - plain)


if __name__ == "__main__":
    main()
