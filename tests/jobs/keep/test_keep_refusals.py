"""The states that `keep()` will not use, and what it says of them."""

import resource

import pytest
from kept_jobs import ends_equal, launch, lines_of_keep


@pytest.mark.slow
def test_changed_settings_and_shapes_are_named(run):
    source = """
        dist.init_process_group("gloo")
        objects = build(**[{}, {"lr": 0.5}, {"width": 8}][attempt])
        state = adjourn.keep(**objects)
        train(objects, state, 2)
        say(attempt, "rate", round(objects["optimizer"].param_groups[0]["lr"], 5))
        train(objects, state, 2 * attempt + 2)
        if attempt < 2:
            kill() if rank else dist.barrier()
        check(objects, 6, width=8)
        dist.destroy_process_group()
    """
    job = ends_equal(launch(run, source, restarts=2)).says("1 rate 0.0081")
    first, second = lines_of_keep(job)
    assert first.endswith("changed settings: optimizer's lr was 0.01 and is now 0.5")
    assert second.startswith(
        "resuming at step 0 from the script's own state; 4 committed steps are"
    )
    assert "step 4 is refused: model.0.weight was float32 [16, 4] and is float32 [8, 4]" in second


SPOILED = {
    "half updated": ('if moment == "updated" and step == 5: dist.barrier(); kill() if rank else dist.barrier()', "no newer copy is whole"),
    "changed after commit": ('if (moment, step) == ("committed", 4): next(objects["model"].parameters()).detach().add_(1); dist.barrier(); kill() if rank else dist.barrier()', "its parameters have changed since commit()"),
    "swapped through data": ('if (moment, step) == ("committed", 4): [p.data.mul_(2) for p in objects["model"].parameters()]; dist.barrier(); kill() if rank else dist.barrier()', "its parameters have changed since commit()"),
    "one value through data": ('if (moment, step) == ("committed", 4): objects["model"].module[1].bias.data[7] += 1; dist.barrier(); kill() if rank else dist.barrier()', "its parameters have changed since commit()"),
    "not finite": ('if (moment, step) == ("reduced", 3): next(objects["model"].parameters()).grad[0, 0] = torch.nan\n                if (moment, step) == ("start", 7): kill() if rank else dist.barrier()', "model.0.weight is not finite"),
    "unreduced": ('if (moment, step) == ("reduced", 3): next(objects["model"].parameters()).grad.fill_(rank)\n                if (moment, step) == ("start", 4): kill() if rank else dist.barrier()', "step 4 is refused: the ranks' parameters had come to differ"),
}  # fmt: skip


@pytest.mark.ci_runs(2)
@pytest.mark.slow
@pytest.mark.parametrize("name", SPOILED)
def test_a_spoiled_state_gives_way_to_an_older_copy(run, name):
    source = f"""
        dist.init_process_group("gloo")
        objects = build()
        state = adjourn.keep(**objects, every=3)
        def at(moment, step):
            if not attempt:
                {SPOILED[name][0]}
        train(objects, state, 8, at)
        check(objects, 8)
        dist.destroy_process_group()
    """
    ends_equal(launch(run, source)).says("resuming at step 3 from memory", SPOILED[name][1])


@pytest.mark.slow
def test_a_few_changed_values_of_a_large_frozen_parameter_are_seen(run):
    source = """
        objects = build()
        table = nn.Embedding.from_pretrained(torch.zeros(1000, 100))
        objects["model"].register_parameter("table", table.weight)
        state = adjourn.keep(**objects, every=3)
        def at(*now):
            if now == ("committed", 4) and not attempt:
                table.weight.data[0, 1] = 1
                raise OSError("in an evaluation")
        train(objects, state, 7, at)
        say("table", table.weight.sum().item())
    """
    job = launch(run, source, ranks=1).ends(0)
    job.says("model.table has changed", "resuming at step 3 from memory", "table 0.0")


@pytest.mark.slow
def test_an_update_after_a_failed_backward_raises_the_failure(run):
    source = """
        dist.init_process_group("gloo")
        objects = build()
        state = adjourn.keep(**objects, every=2)
        train(objects, state, 3)
        if not attempt:
            loss = objects["model"](torch.randn(8, 4)).sum()
            dist.barrier()
            try:
                kill() if rank else loss.backward()
            except Exception:
                objects["optimizer"].step()
                say("updated")
        check(objects, 3)
        dist.destroy_process_group()
    """
    assert "updated" not in ends_equal(launch(run, source)).says("resuming at step 3 from").lines


@pytest.mark.slow
def test_an_outage_is_not_held_against_the_state(run):
    source = """
        dist.init_process_group("gloo")
        objects = build()
        state = adjourn.keep(**objects)
        train(objects, state, 3)
        open("missing") if attempt < 4 and rank else dist.barrier()
        dist.destroy_process_group()
    """
    lines = lines_of_keep(launch(run, source, restarts=4).ends(0))
    assert lines == ["resuming at step 3 from memory; no step is lost"] * 4


NO_ROOM = """
    dist.init_process_group("gloo")
    objects = build(width=1000)
    state = adjourn.keep(**objects, every=1, big=nn.Embedding.from_pretrained(torch.empty({}, 1000)))
    train(objects, state, 3)
    check(objects, 3, width=1000)
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_limit_on_file_size_is_said_at_once_and_training_goes_on(run):
    limit = "prlimit", f"--fsize=100000:{resource.getrlimit(resource.RLIMIT_FSIZE)[1]}"
    job = ends_equal(launch(run, NO_ROOM.format(100).replace("empty", "zeros"), before=limit))
    (line,) = lines_of_keep(job)
    assert "not kept, and training goes on" in line and "`ulimit -f` allows 0.10 MB" in line


@pytest.mark.slow
def test_a_lack_of_memory_is_said_at_once_and_training_goes_on(cgroup, run):
    (cgroup / "memory.limit_in_bytes").write_text(str(2 << 30))
    enter = "sh", "-c", f'echo $$ > {cgroup}/cgroup.procs; exec "$@"', "-"
    (line,) = lines_of_keep(ends_equal(launch(run, NO_ROOM.format(600_000), before=enter)))
    assert "not kept, and training goes on: the copies take 2,400 MB of memory" in line


@pytest.mark.slow
def test_mistakes_get_an_error_or_one_warning(run):
    source = """
        def refused(**arguments):
            try:
                adjourn.keep(**arguments)
            except (TypeError, ValueError, adjourn.AdjournError) as error:
                say(error)
        refused(model=nn.Linear(1, 1))
        dist.init_process_group("gloo")
        refused()
        objects = build()
        refused(odd=object())
        refused(commit=1)
        refused(**objects, every=0)
        refused(**objects, step=rank)
        refused(**objects, folder="/proc/nowhere")
        class Odd:
            state_dict, load_state_dict = (lambda self: {"f": lambda: 1}), print
        state = adjourn.keep(**objects, odd=Odd())
        train(objects, state, 3, lambda moment, step: moment == "updated" and dist.barrier())
        check(objects, 3)
        dist.destroy_process_group()
    """
    job = ends_equal(launch(run, source, restarts=0))
    job.says(
        "needs the process group", "has found no model", "is no plain value", "a commit of its own"
    )
    job.says(
        "warning: keep(): odd",
        "at least 1, not 0",
        "the same step= and every=",
        "cannot write in /proc/nowhere",
    )
    assert job.output.count("warning: keep()") == 1, job.output
