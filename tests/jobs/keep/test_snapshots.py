"""Snapshots that nobody has asked for, and those that must not replace a good one."""

import re

import pytest
from kept_jobs import ends_equal, launch, toy_script
from node_jobs import static

# Trains until every rank has taken a snapshot, and for two more steps. Then all ranks are killed.
UNASKED = """
    from adjourn._keep.snapshots import Snapshots
    taken, take = [], Snapshots._copy
    Snapshots._copy = lambda self, header, *rest: take(self, header, *rest) and not taken.append(header.step)
    dist.init_process_group("gloo")
    {set_up}
    objects = toy.build()
    state = adjourn.keep(**objects)
    last = state.step + 3 if attempt else 10**6
    def at(moment, step):
        {chore}
        if moment == "start" and not attempt:
            is_over = torch.tensor(bool(taken) and step > max(taken[0] + 2, 8))
            dist.all_reduce(is_over, dist.ReduceOp.MIN)
            is_over and kill()
    train(objects, state, last, at)
    calm = toy.build()
    train(calm, None, last, at)
    say("equal" if all(map(torch.equal, tensors(objects).values(), tensors(calm).values())) else "DIFFERENT")
    dist.destroy_process_group()
"""
WITHOUT_DDP = "nn.parallel.DistributedDataParallel = lambda model, **_: model"
FORMS = {
    "one rank": ("", ""),
    "fsdp2": ("toy.build = lambda build=build: build(shard=True)", ""),
    "a collective in the update": ("", 'moment == "updated" and dist.barrier()'),
    "replicas that drift apart": (WITHOUT_DDP, ""),
}


def resumed_step(job):
    return int(re.search(r"resuming at step (\d+) from memory", job.output)[1])


@pytest.mark.parametrize(
    "form", [pytest.param(f, marks=[pytest.mark.slow] * (f != "one rank")) for f in FORMS]
)
def test_no_ordinary_job_needs_a_setting(run, form):
    (set_up, chore), ranks = FORMS[form], 1 if form == "one rank" else 2
    job = ends_equal(launch(run, UNASKED.format(set_up=set_up, chore=chore), ranks=ranks), ranks)
    assert resumed_step(job.never_says("warning", "every=")) > 0


@pytest.mark.slow
def test_the_plan_reaches_the_ranks_of_another_node(fresh):
    toy_script(fresh, "")
    source = "import toy\nfrom toy import *\nif True:" + UNASKED.format(
        set_up=FORMS["fsdp2"][0], chore=""
    )
    for job in static(fresh, source, "--max-restarts=1", env={"OMP_NUM_THREADS": "1"}):
        assert resumed_step(ends_equal(job, ranks=1).never_says("warning: keep")) > 0


@pytest.mark.slow
def test_the_other_shards_wait_for_one_that_is_not_finite(run):
    """The weights stay finite, so nothing spreads it to the other rank."""
    source = """
        dist.init_process_group("gloo")
        objects = build(shard=True)
        state = adjourn.keep(**objects, every=1)
        def at(*now):
            if now == ("updated", 3) and rank and not attempt:
                next(iter(objects["optimizer"].state.values()))["exp_avg_sq"].to_local()[0] = torch.inf
            if now == ("start", 8) and not attempt:
                dist.barrier()
                raise OSError("a passing fault")
        train(objects, state, 9, at)
        check(objects, 9, shard=True)
        dist.destroy_process_group()
    """
    job = launch(run, source).ends(0)
    job.says("exp_avg_sq is not finite", "resuming at step 3 from memory; 5 committed steps are")
    assert job.lines.count("equal") == 2


@pytest.mark.slow
def test_a_mask_need_not_be_finite_and_a_checkpoint_with_nan_gives_way(run):
    source = """
        objects = build()
        objects["model"].mask = nn.Parameter(torch.full([2], -torch.inf), requires_grad=False)
        weight = objects["model"][0].weight
        attempt and weight.detach().fill_(torch.nan)  # as from a checkpoint of step 6
        state = adjourn.keep(**objects, every=2, step=6 if attempt else 0)
        def at(*now):
            if now == ("reduced", 4) and not attempt:
                weight.grad.fill_(torch.nan)
            if now == ("start", 7) and not attempt:
                raise FloatingPointError
        train(objects, state, 8, at)
        check(objects, 8)
    """
    job = ends_equal(launch(run, source, ranks=1), ranks=1)
    job.says("resuming at step 4 from memory", "the script's own state, of step 6, has NaN")


@pytest.mark.slow
def test_none_is_taken_unasked_that_could_outlast_a_timeout(run):
    source = """
        import datetime
        from adjourn._keep import budget
        budget._SECONDS_A_BYTE = 0.1  # so that this model counts as a large one
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=170))
        objects = build()
        train(objects, adjourn.keep(**objects), 3)
        dist.destroy_process_group()
    """
    launch(run, source).ends(0).says("no snapshots are taken", "time out after 170 s")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("form", ["on rank 0 alone", "differs by rank"])
def test_a_large_average_that_is_not_replicated(run, form):
    source = f"""
        from adjourn._keep import budget
        budget.SHARE = 1
        def work(keep):
            objects = build()
            has_one = not rank or {form == "differs by rank"}
            average = nn.Embedding.from_pretrained(torch.randn(600, 600)) if has_one else None
            state = keep and keep(**objects)
            def at(moment, step):
                if moment == "updated" and has_one:
                    average.weight.data.mul_(0.9).add_(next(objects["model"].parameters())[0, 0].item())
                if (moment, step) == ("start", 20) and keep and not attempt:
                    dist.barrier()
                    kill()
            train(objects, state, 22, at)
            return average.weight if has_one else torch.zeros(1)
        dist.init_process_group("gloo")
        say("equal" if torch.equal(work(adjourn.keep), work(None)) else "DIFFERENT")
        dist.destroy_process_group()
    """
    assert resumed_step(ends_equal(launch(run, source)).never_says("warning")) > 4
