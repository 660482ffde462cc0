"""`adjourn run --keep`, on scripts and tools that know nothing of adjourn."""

import json
import sys

import pytest
from tuning_jobs import SCRIPTS, compare, environment, extra

TRAINER, LIGHTNING = SCRIPTS / "tune_with_trainer.py", SCRIPTS / "tune_with_lightning.py"
TRACKED = {"report_to": ["tensorboard", "wandb"]}


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("packages", "options", "faults"),
    [
        ("trackers", TRACKED, "0:save:3 1:update:3 0:evaluation:8"),
        ("oldest trackers", TRACKED, "0:epoch:4 1:step:5"),
        extra("trackers", TRACKED, "0:step:2 0:evaluation:8 1:step:8:raise"),
        extra("oldest trackers", TRACKED, "0:save:3 0:evaluation:12"),
        extra("", {"bf16": True}, "1:step:1 0:log:4 1:evaluated:4 0:save:12 0:log:12"),
        extra("", {"gradient_accumulation_steps": 7}, "1:step:1 0:epoch:2 0:step:2"),
        extra(
            "",
            {"dataloader_num_workers": 1, "save_strategy": "epoch", "load_best_model_at_end": True},
            "1:step:2 0:save:4 0:step:9",
        ),
        extra(
            "oldest", {"max_steps": 10, "ignore_data_skip": True}, "1:step:2 1:update:3 0:save:10"
        ),
    ],
)
def test_a_trainer_leaves_what_an_undisturbed_one_does(run, packages, options, faults):
    expected = ["final/model.safetensors", "rows.jsonl"]
    expected += ["tensorboard 0", "wandb 0"] if options is TRACKED else []
    program, env = [TRAINER, json.dumps(options)], environment(*packages.split())
    job = compare(run, program, faults, env, expected=expected)
    assert job.output.count("no step is lost") == len(faults.split()), job.output


def loggers(package):
    made = [{"class_path": f"{package}.loggers.{name}Logger", "init_args": {"save_dir": "."}}
            for name in ("CSV", "TensorBoard", "Wandb")]  # fmt: skip
    made[1]["init_args"]["name"] = "boards"
    return f"--trainer.logger={json.dumps(made)}"


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("packages", "package", "faults", "exact"),
    [
        ("trackers", "lightning.pytorch", "0:saved:6 1:step:13:raise", [6, 13]),
        ("oldest trackers", "pytorch_lightning", "0:evaluation:8", [8]),
        # The average is swapped in for a validation, and after step 12 each rank has its own state.
        extra(
            "trackers", "lightning.pytorch", "0:step:2 0:evaluation:8 1:step:9 0:step:14", [2, 9]
        ),
        extra("trackers", "pytorch_lightning", "0:step:4 0:save:9 0:save:12", [4, 9, 12]),
        extra("oldest trackers", "lightning.pytorch", "0:save:4 0:saved:6 1:step:7", [4, 6, 7]),
    ],
    ids=str,
)
def test_lightnings_command_line_leaves_what_an_undisturbed_one_does(
    run, packages, package, faults, exact
):
    expected = "final.pt", "lightning_logs/version_0/metrics.csv", "tensorboard 0", "wandb 0"
    env = environment(*packages.split(), PACKAGE=package)
    job = compare(run, [LIGHTNING, "fit", loggers(package)], faults, env, expected=expected)
    job.says(*(f"resuming at step {step} from memory; no step is lost" for step in exact))


SMALL = """
    import gc, weakref, transformers
    class Net(torch.nn.Linear):
        def forward(self, x):
            with open(f"seen-{rank}", "a") as file:
                print(*x[:, 0].int().tolist(), file=file)
            return {"loss": super().forward(x).square().mean()}

    def make(**options):
        quiet = dict(use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True)
        arguments = transformers.TrainingArguments("out", **quiet | {"per_device_train_batch_size": 4} | options)
        transformers.set_seed(0)
        rows = [{"x": torch.tensor([float(number)])} for number in range(96)]
        return transformers.Trainer(Net(1, 1), arguments, train_dataset=rows)
"""


def take_seen(run):
    files = list(run.folder.glob("seen-*"))
    seen = [int(word) for path in files for word in path.read_text().split()]
    for path in files:
        path.unlink()
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "accumulation", "packages"),
    [
        ([2, 3, 3], 1, []),
        extra([2, 3, 1], 2, []),
        extra([3, 2, 2], 3, ["oldest"]),
        extra([1, 2, 3], 1, []),
    ],
    ids=str,
)
@pytest.mark.ci_runs(1)
def test_at_another_world_size_each_sample_comes_once_in_an_epoch(
    run, sizes, accumulation, packages
):
    """Each job but the last is stopped inside the first epoch, and the next resumes its folder."""
    script = run.write(
        SMALL
        + f"\n    make(num_train_epochs=2, gradient_accumulation_steps={accumulation}).train()"
    )
    seen, stops = [], [1, 2] if accumulation > 1 else [5, 7]
    for ranks, stop in zip(sizes, [*stops, None], strict=True):
        env = environment(*packages, FAULTS=f"0:step:{stop}:raise")
        job = run.launch("--keep-folder=kept", script, ranks=ranks, env=env).ends(1 if stop else 0)
        lines = [path.read_text().splitlines() for path in sorted(run.folder.glob("seen-*"))]
        whole = len(lines[0]) if stop else None  # the other ranks had begun one more step
        seen += [int(word) for each in lines for line in each[:whole] for word in line.split()]
        take_seen(run)
    job.says("resuming at step")
    assert sorted(seen) == sorted(2 * [*range(96)])


@pytest.mark.slow
def test_the_flag_leaves_alone_what_it_cannot_keep_and_holds_no_finished_trainer(run):
    source = """
    (trainer := make(max_steps=2)).train()
    weight = weakref.ref(trainer.model.weight)
    trainer.accelerator.free_memory(); del trainer; gc.collect()
    say("is freed:", weight() is None)
    class Copied(transformers.Trainer):
        def _inner_training_loop(self, args, **_): self.callback_handler.on_train_begin(args, self.state, self.control)
    (copied := make(max_steps=2)).__class__ = Copied
    copied.train()
    make(max_steps=2, auto_find_batch_size=True).train()
    sys.modules["transformers"].__version__ = "9.0.0"
    make(max_steps=2).train()
    make(max_steps=2).train()
    """
    job = run.adjourn(SMALL + source, "--keep", "--max-restarts=1").ends(0)
    job.says(
        "is freed: True", "has a training loop of its own", "since auto_find_batch_size is set"
    ).never_says("has found no Trainer")
    assert job.output.count("adjourn does not know transformers 9.0.0") == 1, job.output


@pytest.mark.slow
def test_a_refused_state_sends_the_trainer_to_an_older_one(run):
    """The trainer has been put at step 6 by then, so it must begin again for step 4."""
    source = """
    class Spoils(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 6 and int(os.environ["TORCHELASTIC_RESTART_COUNT"]) == 0:
                raise OSError("a passing fault")
    from adjourn._keep import restore, catalog
    check = restore._check
    def refusing(sources, *more):
        if sources.state.label.step == 6: raise catalog.Refused("the test says so")
        return check(sources, *more)
    restore._check = refusing
    (kept := make(max_steps=9)).add_callback(Spoils())
    kept.train()
    (plain := make(max_steps=9)).train()
    say("equal:", torch.equal(kept.model.weight, plain.model.weight))
    """
    job = run.adjourn(SMALL + source, "--keep-every=4", "--max-restarts=1").ends(0)
    job.says("resuming at step 4 from memory", "the test says so", "equal: True")


@pytest.mark.slow
def test_a_restart_repeats_no_evaluation_or_save_that_was_over(run):
    source = """
    class Says(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, **_): say("evaluated", state.global_step)
        def on_save(self, args, state, control, **_): say("saved", state.global_step)
    trainer = make(max_steps=3, save_strategy="steps", save_steps=2)
    trainer.args.eval_strategy, trainer.args.eval_steps, trainer.eval_dataset = "steps", 2, trainer.train_dataset[:4]
    trainer.add_callback(Says())
    trainer.train()
    """
    env = environment(FAULTS="0:save:2:raise 0:step:2:raise")
    job = run.adjourn(
        SMALL + source, "--keep", "--max-restarts=2", "--restart-wait=0", ranks=1, env=env
    ).ends(0)
    assert [job.lines.count(each) for each in ("evaluated 2", "saved 2")] == [1, 1], job.output


@pytest.mark.slow
def test_each_program_of_a_wrapper_is_a_training_of_its_own(run):
    script = run.write(SMALL + "\n    make(max_steps=3).train()")
    twice = "sh", "-c", f"{sys.executable} {script} && {sys.executable} {script}"
    job = run.launch("--keep", "--max-restarts=1", "--no-python", *twice, ranks=1).ends(0)
    assert job.output.count("keep(): keeping model") == 2 and len(take_seen(run)) == 24, job.output


FAILS_ONCE = 'assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "2"'


def test_the_flag_says_once_that_it_has_found_no_trainer(run):
    job = run.adjourn(FAILS_ONCE, "--keep", "--max-restarts=2", "--restart-wait=0").ends(0)
    assert job.says("--keep has found no Trainer").output.count("has found no") == 1, job.output
    run.adjourn("pass", "--keep").ends(0).says("--keep has no effect without --max-restarts")
    job = run.adjourn("pass", "--keep-folder=/proc/none").ends(2)
    job.says("--keep-folder: cannot write to '/proc/none'")


def test_a_restart_of_a_trainer_mentions_the_flag_once(run):
    """A stand-in has the module's name, since the real one takes seconds to import."""
    run.write("", "transformers/__init__.py", prelude="")
    run.write("", "transformers/trainer.py", prelude="")
    flags, hint = ("--max-restarts=2", "--restart-wait=0"), "with --keep, a Trainer goes on"
    job = run.adjourn(f"import transformers.trainer; {FAILS_ONCE}", *flags).ends(0)
    assert job.says("with --keep, a Trainer goes on").output.count(hint) == 1, job.output
    run.adjourn(FAILS_ONCE, *flags).ends(0).never_says(hint)
