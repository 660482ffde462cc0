"""The storm's process starts its launchers here, and adopts every process that descends from one.

Run as a script, this is a server that has imported torch. A launcher that is going to fork its
ranks is itself forked from it, since its imports would be most of a healthy run. Any other is a
new interpreter, as it is for users.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).resolve().parents[1]))
import launchers
from runner import is_alive, kill_all, tree

from adjourn._os import processes

FORKS = "--start-method=forkserver"


class Launcher(psutil.Process):
    """Psutil knows each process by its pid and start time."""

    exit_code = None

    def has_exited(self):
        if self.exit_code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.exit_code = os.waitstatus_to_exitcode(ended[1])
        return self.exit_code is not None

    def processes(self):
        return [] if self.has_exited() else tree(self)


class Starter:
    def __init__(self):
        processes.adopt_orphans()  # so whatever outlives a launcher is our descendant
        self._server = subprocess.Popen(
            [sys.executable, __file__],
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def start(self, arguments, folder, variables):
        request = [[*map(str, arguments)], str(folder), variables]
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return Launcher(int(self._server.stdout.readline()))

    def survivors(self):
        found = psutil.Process().children(recursive=True)
        return [each for each in found if each.pid != self._server.pid and is_alive(each)]

    def close(self):
        kill_all(self.survivors)
        self._server.communicate()


def next_request():
    """Returns in the launcher. Its parent exits at once, which makes it the storm's child."""
    for line in sys.stdin:
        reader, writer = os.pipe()
        if os.fork() == 0:
            if (pid := os.fork()) == 0:
                os.close(reader)
                os.close(writer)
                return json.loads(line)
            os.write(writer, str(pid).encode())
            os._exit(0)
        os.wait()
        print(os.read(reader, 32).decode(), flush=True)
        os.close(reader)
        os.close(writer)
    os._exit(0)


if __name__ == "__main__":
    launchers.preload("torch", "torch._dynamo", "torch.distributed.elastic.rendezvous")
    arguments, folder, variables = next_request()
    launchers.detach(folder, "output", "output")
    os.environ.update(variables)
    if FORKS not in arguments:
        os.execv(sys.executable, [sys.executable, "-m", "adjourn", *arguments])
    from adjourn._cli import main

    sys.exit(main(arguments))
