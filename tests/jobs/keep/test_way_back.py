"""What a restarted script finds where it goes on, what it leaves behind, and what it is told."""

import json
import signal

import pytest
from kept_jobs import ends_equal, launch, lines_of_keep

# `work(state_of, fail)` gives what must equal an undisturbed run's. `compare` runs it with a fault
# and a retry, and then without `keep()`.
COMPARE = """
    import collections, copy, dataclasses, itertools, numpy
    from torch.utils.data import DataLoader
    class Unkept:
        step, resume = 0, iter
        def __init__(self, **values): vars(self).update(values)
        def commit(self): self.step += 1
    def toy():
        torch.manual_seed(0); random.seed(0)
        model = nn.Linear(4, 1)
        return model, torch.optim.Adam(model.parameters(), 0.1)
    def step(model, optimizer, x=None):
        optimizer.zero_grad()
        (loss := model(torch.randn(2, 4) if x is None else x).square().mean()).backward()
        optimizer.step()
        return loss
    def compare(work, *arguments, at=7):
        for each in adjourn.attempts(2, backend="gloo"):
            with each as group:
                calls = itertools.count(1)
                def fail():
                    if not group.attempt and next(calls) == at: raise OSError("a passing fault")
                got = work(adjourn.keep, fail, *arguments)
        wanted = work(Unkept, lambda: None, *arguments)
        say("equal" if group.attempt and repr(got) == repr(wanted) else f"DIFFERENT {got} {wanted}")
"""


def compared(run, source):
    return launch(run, COMPARE + source, ranks=1, restarts=0)


@pytest.mark.slow
def test_resume_goes_on_in_any_iterable(run):
    source = """
    from tqdm import tqdm
    from torchdata.stateful_dataloader import StatefulDataLoader
    reads = collections.Counter()
    class Noisy(torch.utils.data.Dataset):
        def __len__(self): return 200
        def __getitem__(self, index):
            reads["items"] += 1
            return torch.randn(4) + index / 200
    def shuffled(rng):
        for index in rng.permutation(100): yield torch.full([2, 4], index / 100)
    def work(keep, fail, kind, options, wrap):
        model, optimizer = toy()
        loader, rng, seen = kind(Noisy(), 2, shuffle=True, **options), numpy.random.default_rng(0), 0
        state = keep()
        for epoch in state.resume(range(3)):
            for i, x in state.resume(wrap(loader, rng)):
                fail()
                step(model, optimizer, x)
                state.commit()
                seen += i
        return model.weight.tolist(), seen
    plain = lambda loader, rng: enumerate(loader)
    compare(work, DataLoader, {}, plain, at=190)
    assert reads["items"] < 2 * 600 + 20, "the epoch so far was read again"
    for options in {"num_workers": 2}, {"num_workers": 3, "persistent_workers": True}:
        compare(work, DataLoader, options, plain, at=190)
    compare(work, StatefulDataLoader, {}, plain, at=190)
    for wrap in (
        lambda loader, rng: enumerate(tqdm(loader, disable=True)),
        lambda loader, rng: tqdm(enumerate(loader), disable=True),
        lambda loader, rng: zip(range(100), loader),
        lambda loader, rng: enumerate(shuffled(rng)),
        lambda loader, rng: enumerate(torch.randn(100, 2, 4)),
    ):
        compare(work, DataLoader, {}, wrap, at=190)
    """
    job = ends_equal(compared(run, source), ranks=9).never_says("warning: keep")
    assert lines_of_keep(job) == ["resuming at step 189 from memory; no step is lost"] * 9
    assert "runs again" not in job.output


@pytest.mark.slow
def test_the_scripts_own_state_is_found_wherever_it_is(run):
    source = """
    import torchmetrics
    Score = collections.namedtuple("Score", "loss step")
    @dataclasses.dataclass(slots=True)
    class Totals:
        steps: int = 0
    class Trainer:
        def __init__(self, keep):
            self.model, self.optimizer = toy()
            self.epoch, self.name = 0, None
            self.state = keep()
            self.name = str(time.time())  # set-up, which no restart may overrule
        def fit(self, fail):
            name = self.name
            while self.epoch < 4:
                for _ in range(self.state.step % 3, 3):
                    fail()
                    step(self.model, self.optimizer)
                    self.state.commit()
                self.epoch += 1
            return self.model.weight.tolist(), self.epoch, name == self.name
    compare(lambda keep, fail: Trainer(keep).fit(fail))

    def passed(keep, fail):
        model, optimizer = toy()
        stats, worst, scores, totals = {"sum": 0.0}, 0.0, [], Totals()
        mean, recent, running = torchmetrics.MeanMetric(), collections.deque(maxlen=3), torch.zeros(())
        alias, counts, smooth = running, [0.5] * 1000, torch.zeros(3)
        state = keep(stats=stats, worst=worst, patience=5)
        for number in range(state.step, 10):
            fail()
            loss = step(model, optimizer)
            state.commit()
            stats["sum"] += loss.item(); totals.steps += 1; state.patience -= 1
            worst = max(worst, loss.item())
            scores.append(Score(loss.item(), number)); recent.append(number)
            mean.update(loss.detach()); running += loss.detach()
            counts[number] += 1; smooth.data.lerp_(loss.detach(), 0.5)
        return stats, worst, scores, totals, state.patience, mean.compute(), recent, alias, sum(counts), smooth
    compare(passed)

    def grows(keep, fail, resumes):
        model, _ = toy()
        optimizer = torch.optim.Adam([model.bias], 0.1)
        state = keep()
        for number in state.resume(range(10)) if resumes else range(state.step, 10):
            if number == 4:
                optimizer.add_param_group({"params": [model.weight], "lr": 0.01})
            fail()
            model.zero_grad(); step(model, optimizer)
            state.commit()
        return model.weight.tolist(), optimizer.param_groups[1]["lr"]
    compare(grows, False, at=6); compare(grows, False); compare(grows, True)

    def two_loops(keep, fail):
        model, optimizer = toy()
        state = keep()
        for _ in state.resume(range(4)):
            fail(); step(model, optimizer); state.commit()
        for _ in state.resume(itertools.count()):
            fail(); step(model, optimizer); state.commit()
            if state.step == 9: break
        return model.weight.tolist()
    compare(two_loops)
    """
    ends_equal(compared(run, source), ranks=6).never_says("warning: keep")


SAVES_AT_THE_TOP = """
    import shutil
    from safetensors.torch import save_file
    dist.init_process_group("gloo")
    objects = build()
    state = adjourn.keep(**objects)
    def at(moment, step):
        if moment == "start" and rank == 0:
            weight = objects["model"].module[0].weight.detach()
            os.makedirs("draft")
            save_file({"weight": weight}, "draft/model")
            torch.save(weight, "draft/more")
            shutil.rmtree("last", ignore_errors=True)
            os.rename("draft", "last")
            print(step, weight.sum().item(), file=open("log", "a"))
            if attempt:
                open(f"by attempt {attempt}", "w").write("wrong")
        if (attempt, moment, step, rank) == (0, "committed", 3, 1):
            kill()
        if (attempt, moment, rank) == (1, "reduced", 0) and os.path.exists("dies on its way"):
            kill()
        if moment == "committed":
            dist.barrier()
    train(objects, state, 4, at)
    dist.destroy_process_group()
"""


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("dies_on_its_way", [False, True])
def test_a_step_that_runs_again_leaves_the_files_of_its_first_run(run, dies_on_its_way):
    def files():
        paths = run.folder / "last" / "model", run.folder / "last" / "more", run.folder / "log"
        return [path.read_bytes() for path in paths]

    launch(run, SAVES_AT_THE_TOP.replace('(0, "committed", 3, 1)', "None"), restarts=0).ends(0)
    wanted = files()
    (run.folder / "log").unlink()
    if dies_on_its_way:
        (run.folder / "dies on its way").touch()
    job = launch(run, SAVES_AT_THE_TOP).ends(137 if dies_on_its_way else 0)
    job.says("step 3 runs again to reach commit()")
    assert files() == wanted and not list(run.folder.glob(".adjourn-undo*"))
    assert dies_on_its_way or not (run.folder / "by attempt 1").exists()


@pytest.mark.slow
def test_what_cannot_be_kept_is_named_in_the_first_steps(run):
    source = """
        import io, itertools, logging, tqdm
        class Picky:
            count = 0
            def state_dict(self): return {"count": self.count}
            def load_state_dict(self, state): self.count = state["n"]
        dist.init_process_group("gloo")
        objects, picky = build(), Picky()
        batches, memory = (torch.randn(4) + n for n in itertools.count()), torch.zeros(1 << 19)
        data, teacher = torch.zeros(1 << 19), nn.Linear(1000, 1000)
        bar, log, file = tqdm.tqdm(disable=True), logging.getLogger(), open(f"log{rank}", "w")
        state = adjourn.keep()
        for step in range(state.step, 4):
            memory += next(batches).sum() + data[0]
            began = time.time(); bar.update(); log.debug(began); print(step, file=file)
            train(objects, state, step + 1)
            if (attempt, step) == (0, 2):
                say("third step"); dist.barrier(); rank and kill()
        dist.destroy_process_group()
    """
    job = launch(run, source).ends(0)
    early, _, late = job.output.partition("adjourn: restarting")
    warnings = sorted(line.split()[3] for line in early.splitlines() if "warning: keep" in line)
    assert warnings == ["batches", "memory", "picky"], job.output
    assert "keeping picky, teacher, model, optimizer, scheduler and the variables" in early
    assert "picky is left as the script has made it, since KeyError" in late
    assert "not exact: batches was not kept, memory was not kept" in late


@pytest.mark.slow
def test_a_model_that_was_only_found_can_be_deleted_and_a_changing_one_is_kept(run):
    source = """
        import copy, weakref
        dist.init_process_group("gloo")
        objects = build(width=100_000)
        average, unused = copy.deepcopy(objects["model"].module), nn.Linear(1000, 1000)
        state = adjourn.keep()
        weight = weakref.ref(unused.weight)
        del unused
        assert weight() is None
        for step in state.resume(range(4)):
            (attempt, step, rank) == (0, 3, 1) and kill()
            train(objects, state, step + 1)
            average[0].weight.data.add_(1)
        say("added", round((average[0].weight - build(width=100_000)["model"].module[0].weight).mean().item()))
        dist.destroy_process_group()
    """
    job = launch(run, source).ends(0)
    assert job.says("resuming at step 3 from memory; no step is lost\n").lines.count("added 4") == 2


@pytest.mark.slow
def test_a_step_that_differs_from_its_first_run_is_named(run):
    source = """
        dist.init_process_group("gloo")
        objects = build()
        state = adjourn.keep(**objects)
        for step in state.resume(range(4)):
            if (attempt, step, rank) in [(0, 1, 1), (1, 2, 1)]:
                objects["model"](torch.randn(8, 4))
                while not os.path.exists(f"in backward {attempt}"): time.sleep(0.01)
                kill()
            scale = 1 + (attempt == 2)  # as from a file that has changed
            loss = objects["model"](torch.randn(8, 4)).square().mean() * scale
            first = next(objects["model"].parameters())
            marking = step > attempt and first.register_post_accumulate_grad_hook(lambda _: open(f"in backward {attempt}", "w").close())
            loss.backward()
            objects["optimizer"].step(); objects["optimizer"].zero_grad()
            state.commit()
        dist.destroy_process_group()
    """
    launch(run, source, restarts=2).ends(0).says(
        "step 1 was checked against its first run: exact in its learning rates, random numbers and",
        "not exact: step 2 differs from its first run in its gradients",
    )


@pytest.mark.slow
def test_loops_that_a_restart_could_not_go_on_in_are_refused_or_named(run):
    source = """
    def numbered(state):
        for i, x in enumerate(state.resume(range(2))): state.commit()
    def unwrapped(state):
        for epoch in range(2):
            for x in state.resume(range(2)): state.commit()
    for each in adjourn.attempts(1, backend="gloo"):
        with each:
            model, optimizer = toy()
            for loop in numbered, unwrapped:
                try: loop(adjourn.keep())
                except adjourn.AdjournError as error: say(error)
    def from_the_start(keep, fail):
        model, optimizer = toy()
        state = keep()
        for number in range(10):
            fail(); step(model, optimizer); state.commit()
            with open("log", "a") as log: print(number, file=log)
    compare(from_the_start)
    def never_back(keep, fail):
        model, optimizer = toy()
        state = keep()
        for number in range(0 if state.step else 10):
            fail(); step(model, optimizer); state.commit()
    compare(never_back)
    """
    compared(run, source).ends(0).says(
        "Write state.resume(enumerate(...))",
        "Wrap the loop around it in state.resume() too",
        "not exact: the loop's number was 5 and is 0",
        "log may have its last lines twice",
        "not exact: the script never came back to where step 6 was kept",
    )


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("holds", [True, False], ids=["in a loop", "in a function"])
def test_a_phase_that_runs_again_leaves_a_later_ones_files(run, holds):
    source = f"""
        dist.init_process_group("gloo")
        def phase(number):
            objects = build(lr=0.01 * (number + 1))
            state = adjourn.keep(**objects)
            say("phase", number, "from", state.step)
            def at(moment, step):
                if (moment, step, rank) == ("committed", 4 - 4 * number, 0):
                    open("best", "w").write(str(number))
                if (attempt, number, moment, step, rank) == (0, 1, "start", 4, 1):
                    kill()
            train(objects, state, 5, at)
            check(objects, 5, lr=0.01 * (number + 1))
            return state if {holds} else None
        for number in range(2):
            held = phase(number)
        dist.destroy_process_group()
    """
    job = ends_equal(launch(run, source), ranks=6).says("phase 1 from 3", "had finished before")
    assert job.lines.count("phase 0 from 4") == (2 if holds else 0)
    assert (run.folder / "best").read_text() == "1"


@pytest.mark.slow
def test_each_training_has_its_own_place_in_one_folder(run):
    source = """
        for fold in range(2):
            objects = build(lr=0.01 * (fold + 1))
            state = adjourn.keep(folder="kept")
            say("fold", fold, "from", state.step)
            def at(*now):
                assert (fold, *now) != (1, "start", 3) or os.path.exists("requeued")
            train(objects, state, 5, at)
            check(objects, 5, lr=0.01 * (fold + 1))
    """
    launch(run, source, ranks=1, restarts=0).ends(1).says("step 5 is saved", "step 3 is saved")
    (run.folder / "requeued").touch()
    job = launch(run, source, ranks=1, restarts=0)
    ends_equal(job).says("fold 0 from 4", "fold 1 from 2")


@pytest.mark.slow
def test_status_shows_the_step_and_what_is_not_protected(run):
    source = """
        dist.init_process_group("gloo")
        objects = build()
        state = adjourn.keep()
        train(objects, state, 3)
        say("waiting"); time.sleep(1000)
    """
    for restarts, protection in (1, "protected"), (0, "not protected: the job has no restarts"):
        job = launch(run, source, restarts=restarts).wait_for("waiting", 2)
        run.command("status", job.process.pid).ends(0).says(f"keep(): step 3, {protection}")
        facts = json.loads(run.command("status", "--json", job.process.pid).ends(0).output)["keep"]
        assert (facts["step"], facts["protected"]) == (3, bool(restarts))
        job.send(signal.SIGTERM).ends(143)


def test_a_helper_around_both_keep_and_the_loop_keeps_its_own_arguments(run):
    source = """
    def timed(name, function):
        result = function()
        return name, result
    def work(keep, fail):
        model, optimizer = toy()
        first, state = timed("set-up", keep)
        def train():
            for _ in state.resume(range(9)):
                fail()
                step(model, optimizer)
                state.commit()
        return first, timed("training", train), model.weight
    compare(work)
    """
    job = ends_equal(compared(run, source), ranks=1)
    job.says("resuming at step 6").never_says("not exact")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("variant", [(False, False), (True, False), (False, True)], ids=str)
def test_accelerates_loader_goes_on_from_every_step_of_an_epoch(run, variant):
    pytest.importorskip("accelerate")
    source = """
    from accelerate import Accelerator, DataLoaderConfiguration
    class Noisy(torch.utils.data.Dataset):
        def __len__(self): return 6
        def __getitem__(self, index): return torch.randn(4) + index
    def work(keep, fail, is_seedable, is_stateful):
        model, optimizer = toy()
        settings = DataLoaderConfiguration(
            use_seedable_sampler=is_seedable, use_stateful_dataloader=is_stateful
        )
        loaders = DataLoader(Noisy(), 2, shuffle=True), DataLoader(Noisy(), 2)
        loader, held_out = Accelerator(cpu=True, dataloader_config=settings).prepare(*loaders)
        more = {"held_out": held_out} if is_stateful else {}
        state = keep(model=model, optimizer=optimizer, loader=loader, **more)
        for epoch in range(loader.iteration, 4):
            for x in loader:
                step(model, optimizer, x)
                state.commit()
                fail()
                if state.step % 3 == 1:
                    list(held_out)
            list(held_out)
        return model.weight.tolist(), loader.iteration
    for at in range(1, 6):
        compare(work, *VARIANT, at=at)
    """
    job = compared(run, source.replace("VARIANT", repr(variant))).ends(0)
    assert job.never_says("not exact").output.count("equal\n") == 5
