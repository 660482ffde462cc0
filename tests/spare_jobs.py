"""Pytest's process starts three nodes and their spares here, each on a host of its own."""

import re
import sys

from harness import until
from kept_jobs import toy_script
from namespaces import ENVIRONMENT
from runner import STORE_SERVER

ENDPOINT = "10.77.0.1", 29400
# It trains until the test says `finish`.
TRAIN = """
    import socket
    dist.init_process_group("gloo")
    objects = build()
    state = adjourn.keep(**objects)
    say(f"attempt {attempt}: rank {rank} on {socket.gethostname()} from step {state.step}")
    first, done = state.step, torch.zeros(1)
    while not done:
        time.sleep(0.05)
        if os.path.exists(name := f"raise-{socket.gethostname()}"):
            text = open(name).read()
            os.remove(name)
            raise RuntimeError(text)
        train(objects, state, state.step + 1)
        if state.step == first + 3:
            say(f"attempt {attempt} trains")
        done += os.path.exists("finish")
        dist.all_reduce(done)
    check(objects, state.step)
"""


class Cluster:
    """The rendezvous is on host 0. `nodes` are in the order of their node ranks."""

    def __init__(self, run, network, *flags, spares=1, source=TRAIN, nodes="3", env=None):
        self.run, self.network, self.hosts = run, network, {}
        count = int(nodes.rpartition(":")[2])
        network.build(1 + count + spares)
        self._env = ENVIRONMENT | (env or {})
        server = sys.executable, "-c", STORE_SERVER, *ENDPOINT
        self.server = run.start(*network.on(0), *server, env=self._env)
        self._words = [
            f"--nnodes={nodes}",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint={}:{}".format(*ENDPOINT),
            "--max-restarts=3",
            "--restart-wait=0",
            *flags,
            toy_script(run, source),
        ]
        jobs = [self.start(host) for host in range(1, 1 + count + spares)]
        for job in jobs:
            until(
                lambda job=job: re.search("trains|is a spare", job.output),
                lambda job=job: job.output,
            )
        self.spares = [job for job in jobs if "is a spare" in job.output]
        self.nodes = sorted(set(jobs) - set(self.spares), key=self.ranks)

    def start(self, host):
        events = f"--events=events-{host}"
        job = self.run.launch(
            events, *self._words, ranks=1, before=self.network.on(host), env=self._env
        )
        self.hosts[job] = host
        return job

    @staticmethod
    def ranks(job):
        return [int(rank) for rank in re.findall(r": rank (\d+) on", job.output)]

    def name(self, job):
        return f"host{self.hosts[job]}"

    def make_raise(self, job, text):
        (self.run.folder / "new").write_text(text)
        (self.run.folder / "new").rename(self.run.folder / f"raise-{self.name(job)}")

    def ends_equal(self, jobs, idle=()):
        """These have the weights of an undisturbed run, and none has changed its rank."""
        (self.run.folder / "finish").touch()
        for job in *jobs, *idle:
            job.ends(0).never_says("not exact", "internal error in")
        for job in jobs:
            assert "equal" in job.lines and len(set(self.ranks(job))) == 1, job.output
        assert sorted(self.ranks(job)[0] for job in jobs) == list(range(len(jobs)))
        self.server.kill_all()
