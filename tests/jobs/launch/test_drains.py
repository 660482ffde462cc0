"""A signal to one node has it hand over and leave. Ctrl-C and a signal to all stop the job."""

import importlib.util
import signal
import sys

import pytest
from harness import free_port, until
from kept_jobs import ends_equal, toy_script
from node_jobs import c10d, static
from runner import STORE_SERVER

pytestmark = pytest.mark.slow

# No snapshot is ever taken, so the shards of a node that leaves are nowhere else.
SHARDED = """
    OPEN:
        objects = build(shard=True)
        state = adjourn.keep(**objects, every=10**6)
        say(f"attempt {attempt}: rank {rank} from step {state.step}")
        done, first = torch.zeros(1), state.step
        while not done:
            train(objects, state, state.step + 1)
            state.step == first + 3 and say(f"attempt {attempt} trains")
            done += os.path.exists("finish")
            dist.all_reduce(done)
            time.sleep(0.02)
        check(objects, state.step, shard=True)
"""
WAITS = "say('running'); time.sleep(600)"
# This launcher's clock is an hour ahead, as elastic and adjourn read it.
AHEAD = """
    import datetime, sys, time
    if "run" in sys.orig_argv:
        from torch.distributed.elastic.rendezvous import dynamic_rendezvous
        real = time.time
        time.time = lambda: real() + 3600
        class Shifted:
            now = staticmethod(lambda zone: datetime.datetime.fromtimestamp(time.time(), zone))
        dynamic_rendezvous.datetime = Shifted
"""


@pytest.fixture
def port(run):
    """That of a rendezvous which is served apart from all nodes."""
    server = run.start(sys.executable, "-c", STORE_SERVER, "127.0.0.1", number := free_port())
    yield number
    server.kill_all()


def start(run, name, port, nodes="2", **options):
    return c10d(run, name, port, nodes, "--rdzv-conf=is_host=0", **options)


@pytest.mark.ci_runs(1)
@pytest.mark.parametrize(
    ("opening", "victim"),
    [("dist.init_process_group('gloo')\n    if True", 0), ("with adjourn.process_group()", 1)],
    ids=["unchanged", "library"],
)
def test_a_drained_node_hands_its_shards_over_at_no_cost_in_steps_or_restarts(
    fresh, port, opening, victim
):
    name = toy_script(fresh, SHARDED.replace("OPEN", opening))
    nodes = [start(fresh, name, port) for _ in range(2)]
    for job in nodes:
        job.wait_for("attempt 0 trains")
    spare = start(fresh, name, port).wait_for("is a spare")
    (drained,) = (job for job in nodes if f"rank {victim} from" in job.output)
    nodes.remove(drained)
    drained.send(signal.SIGTERM).ends(143).says("it leaves, and the job goes on")
    spare.wait_for("attempt 1 trains").says(f"rank {victim} from")
    (fresh.folder / "finish").touch()
    for job in *nodes, spare:
        ends_equal(job, ranks=1).says("no step is lost")


def test_lightnings_own_handler_does_not_deadlock_a_drain(run, port):
    """The signal finds rank 0 in backward, and rank 1 in its own code."""
    if not importlib.util.find_spec("lightning"):
        pytest.skip("needs lightning")
    name = run.write(
        """
        import lightning.pytorch as pl
        class Module(pl.LightningModule):
            def training_step(self, batch):
                if (rank, self.global_step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 3, "0"):
                    say("WAITING")
                    while not self.trainer.received_sigterm:
                        time.sleep(0.01)
                return self.net(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        (module := Module()).net = torch.nn.Linear(2, 1)
        trainer = pl.Trainer(accelerator="cpu", devices=1, num_nodes=2, max_steps=6, barebones=True)
        trainer.fit(module, torch.utils.data.DataLoader(torch.ones(16, 2)))
        """
    )
    jobs = [c10d(run, name, port, 2, "--rdzv-conf=is_host=0", "--keep") for _ in range(3)]
    until(lambda: any("is a spare" in job.output for job in jobs), "a spare")
    (drained,) = until(lambda: [job for job in jobs if "WAITING" in job.output], "step 3")
    jobs.remove(drained.send(signal.SIGTERM).ends(143))
    for job in jobs:
        job.ends(0).says("no step is lost").never_says("deadlock", "warning: keep()")


def test_ctrl_c_stops_a_job_that_has_a_spare_and_clocks_that_differ_do_no_harm(run, port):
    name = run.write(WAITS)
    run.write(AHEAD, "site/sitecustomize.py", prelude="")
    jobs = [start(run, name, port), start(run, name, port, env={"PYTHONPATH": "site"})]
    for job in jobs:
        job.wait_for("running")
    jobs.append(start(run, name, port).wait_for("is a spare"))
    jobs[1].send(signal.SIGINT)
    for job in jobs:
        job.ends(130).never_says("the job goes on")


def test_a_signal_to_all_nodes_stops_the_job_and_their_replacements_start_it_again(run, port):
    name, quick = run.write(WAITS), "--rdzv-conf=is_host=0,keep_alive_interval=1"
    jobs = [c10d(run, name, port, 2, quick) for _ in range(4)]
    until(lambda: sum("is a spare" in job.output for job in jobs) == 2, "two spares")
    for job in [job.wait_for("running") for job in jobs if "is a spare" not in job.output]:
        job.send(signal.SIGTERM)
    for job in jobs:
        assert job.ends(143).never_says("the job goes on").output.count("running") <= 1
    jobs = [c10d(run, name, port, 2, quick) for _ in range(2)]
    jobs[0].wait_for("running").send(signal.SIGTERM)  # there is no spare now
    for job in jobs:
        job.ends(143)


def test_sigterm_is_obeyed_while_another_launcher_is_stopped(run):
    jobs = [
        job.wait_for("running") for job in static(run, WAITS, "--node-timeout=3", ranks=[1] * 3)
    ]
    jobs[2].send(signal.SIGSTOP)
    jobs[1].send(signal.SIGTERM)
    for job in jobs[:2]:
        job.ends(None)
    jobs[2].send(signal.SIGCONT).ends(None)
