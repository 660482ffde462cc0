"""`folder=`: what a job leaves there, what the next one makes of it, and what stock DCP does."""

import signal
import sys

import pytest
from harness import BIN, free_port
from kept_jobs import ends_equal, launch, lines_of_keep, toy_script
from node_jobs import static

# Runs until it is stopped, or for two more steps if the folder has a state.
JOB = """
    shard = {shard}
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    objects = build(shard=shard)
    state = adjourn.keep(**objects, folder="kept state é", every=2 if shard else None)
    last = state.step + 2 if state.step else 10**6
    def at(moment, step):
        if (moment, step) == ("committed", 2):
            say("TRAINING")
    train(objects, state, last, at)
    check(objects, last, shard=shard)
    dist.is_initialized() and dist.destroy_process_group()
"""
# Stock DCP, with no code of adjourn's, gives what training to that step gives.
STOCK = """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    def whole(objects):
        model, optimizer = get_state_dict(objects["model"], objects["optimizer"])
        return {"model": model, "optimizer": optimizer, "scheduler": objects["scheduler"].state_dict()}
    loaded = whole(build(shard=shard)) | {"step": 0}
    dcp.load(loaded, checkpoint_id="kept state é")
    calm = build(shard=shard)
    train(calm, None, loaded["step"])
    expected = whole(calm)
    assert loaded["step"] >= 2 and loaded["scheduler"] == expected["scheduler"]
    assert loaded["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    for name, parameter in getattr(calm["model"], "module", calm["model"]).named_parameters():
        assert torch.equal(loaded["model"][name], parameter)
        assert torch.equal(loaded["optimizer"]["state"][name]["exp_avg"], expected["optimizer"]["state"][name]["exp_avg"])
    assert rank or torch.equal(loaded["model"]["1.running_var"], expected["model"]["1.running_var"])
    del calm, parameter
    say("stock DCP agrees")
"""
WITH_STOCK = JOB.replace("    objects = build(", "{stock}    objects = build(", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "shard"),
    [
        (signal.SIGTERM, False),
        pytest.param(signal.SIGINT, False, marks=pytest.mark.extra),
        pytest.param(signal.SIGTERM, True, marks=pytest.mark.extra),
    ],
    ids=["preempted", "ctrl-c", "fsdp2"],
)
def test_a_stopped_job_is_resumed_by_the_next(run, number, shard):
    first = launch(run, JOB.format(shard=shard), restarts=0).wait_for("TRAINING", 2)
    (saved,) = lines_of_keep(first.send(number).ends(128 + number))
    step = saved.split()[1]
    assert saved == f"step {step} is saved in {run.folder}/kept state é"
    second = launch(run, WITH_STOCK.format(shard=shard, stock=STOCK), restarts=0)
    ends_equal(second).says(f"resuming at step {step} from {run.folder}/kept", "stock DCP agrees")


@pytest.mark.slow
def test_stock_dcp_has_the_buffers_of_a_rank_0_that_stopped_before_its_commit(run):
    source = JOB.format(shard=False).replace('"committed", 2', '"reduced", 2')
    launch(run, source.replace('say("TRAINING")', "rank or kill()"), restarts=0).ends(None).says(
        "step 3 is saved in"
    )
    second = launch(run, WITH_STOCK.format(shard=False, stock=STOCK), restarts=0)
    ends_equal(second).says("resuming at step 3", "stock DCP agrees")


@pytest.mark.slow
@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.extra)]
)
def test_under_plain_python(run, number):
    name = toy_script(run, JOB.format(shard=False))
    run.start(sys.executable, name).wait_for("TRAINING").send(number).ends(-number).says(
        "is saved in"
    )
    ends_equal(run.start(sys.executable, name), ranks=1).says("resuming at step")


@pytest.mark.slow
def test_under_torchrun_a_killed_ranks_notes_are_with_its_peer(run):
    name = toy_script(
        run,
        """
        dist.init_process_group("gloo")
        objects = build()
        state = adjourn.keep(**objects, folder="kept")
        is_first = not state.step
        train(objects, state, 8, lambda *now: is_first and rank and now == ("start", 5) and kill())
        check(objects, 8)
        dist.destroy_process_group()
        os._exit(0)  # DDP keeps gloo's threads alive, and one may abort in interpreter shutdown
        """,
    )
    command = BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    run.start(*command, f"--master-port={free_port()}", name).ends(1).says("is saved in")
    job = ends_equal(run.start(*command, f"--master-port={free_port()}", name))
    job.says("resuming at step")


@pytest.mark.slow
def test_a_sigterm_while_the_traceback_is_printed_loses_no_line(run):
    """Torchrun sends one about then, and torch's hook has replaced `sys.stderr` meanwhile."""
    source = """
        class Stopping(Exception):
            def __str__(self):
                signal.raise_signal(signal.SIGTERM)
                return "the script's own error"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        objects = build()
        state = adjourn.keep(**objects, folder="kept")
        train(objects, state, 3)
        raise Stopping
    """
    job = run.start(sys.executable, toy_script(run, source)).ends(-signal.SIGTERM)
    job.says("Stopping: the script's own error", "step 3 is saved in")


@pytest.mark.slow
def test_should_stop_saves_although_the_function_has_returned(run):
    source = """
        def main(group):
            objects = build()
            state = adjourn.keep(**objects, folder="kept")
            while not group.should_stop():
                train(objects, state, state.step + 1)
                state.step == 2 and say("TRAINING")
            say("stopped at", state.step)
        with adjourn.process_group("gloo") as group:
            main(group)
    """
    job = launch(run, source, restarts=0).wait_for("TRAINING", 2).send(signal.SIGTERM).ends(143)
    step = next(line for line in job.lines if line.startswith("stopped at")).split()[-1]
    job.says(f"step {step} is saved in")


@pytest.mark.slow
@pytest.mark.parametrize("shard", [pytest.param(False, marks=pytest.mark.extra), True])
def test_another_world_size(run, shard):
    source = f"""
        from torchdata.stateful_dataloader import StatefulDataLoader
        dist.init_process_group("gloo")
        objects, loader = build(shard={shard}), StatefulDataLoader(range(9))
        unused = torch.get_rng_state()
        state = adjourn.keep(**objects, loader=loader, folder="kept", every=2)
        is_first = not state.step
        assert is_first or not torch.equal(unused, torch.get_rng_state())
        train(objects, state, 4)
        moments = [each["exp_avg"] for each in objects["optimizer"].state.values()]
        whole = [getattr(t, "full_tensor", t.detach)() for t in (*objects["model"].parameters(), *moments)]
        say("state", hash(tuple(torch.cat([t.flatten() for t in whole]).tolist())), objects["scheduler"].get_last_lr())
        dist.barrier()
        if is_first:
            kill()
        train(objects, state, 6)
        dist.destroy_process_group()
    """
    first = launch(run, source, ranks=3, restarts=0).ends(137).says("step 4 is saved in")
    second = launch(run, source, ranks=2, restarts=0).ends(0)
    assert len({line for line in first.lines + second.lines if line.startswith("state")}) == 1
    second.says(
        "not exact: the world size was 3, loader is left as the script has made it, the random generators have new seeds"
    )


@pytest.mark.slow
def test_a_damaged_state_gives_way_and_a_changed_script_is_stopped(run):
    source = """
        width, steps = map(int, os.environ["SIZES"].split())
        objects = build(width)
        state = adjourn.keep(**objects, folder="kept")
        train(objects, state, steps)
        check(objects, steps)
        sys.exit(3)
    """
    name, folder = toy_script(run, source), run.folder / "kept"
    for steps in 1, 2, 4:
        run.launch(name, ranks=1, env={"SIZES": f"16 {steps}"}).ends(3).says(
            f"step {steps} is saved"
        )
    _, newer = sorted(folder.glob("*weights*"))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    changed = run.launch(name, ranks=1, env={"SIZES": "8 5"}).ends(1)
    changed.says("does not fit this script: model.0.weight was float32 [16, 4]", "another folder=")
    assert before == {path: path.read_bytes() for path in folder.iterdir()}
    data = bytearray(before[newer])
    data[len(data) // 2] ^= 1
    newer.write_bytes(data)
    job = run.launch(name, ranks=1, env={"SIZES": "16 5"}).ends(3)
    job.says("resuming at step 2 from", f"step 4 is refused: {newer} is damaged", "equal")


@pytest.mark.slow
def test_two_nodes_write_one_sharded_state(run):
    toy_script(run, "")
    source = "from toy import *\nif True:" + JOB.format(shard=True)
    jobs = static(run, source, ranks=(1, 1), env={"OMP_NUM_THREADS": "1"})
    jobs[0].wait_for("TRAINING").send(signal.SIGTERM)
    assert "is saved in" in "".join(job.ends(143).output for job in jobs)
    ends_equal(launch(run, WITH_STOCK.format(shard=True, stock=STOCK), restarts=0)).says(
        "resuming at"
    )
