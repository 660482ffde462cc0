"""`adjourn run --keep`, on scripts and tools that know nothing of adjourn."""

import json

import pytest
from tuning_jobs import SCRIPTS, compare, environment, extra

TRAINER, LIGHTNING = SCRIPTS / "tune_with_trainer.py", SCRIPTS / "tune_with_lightning.py"
TRACKED = {"report_to": ["tensorboard", "wandb"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("packages", "options", "faults"),
    [
        ("trackers", TRACKED, "0:step:2 0:save:3 1:update:3 0:evaluation:8 1:step:8:raise"),
        ("oldest trackers", TRACKED, "0:save:3 0:epoch:4 1:step:5 0:evaluation:12"),
        extra("", {"bf16": True}, "1:step:1 0:log:4 1:evaluated:4 0:save:12 0:log:12"),
        extra("", {"gradient_accumulation_steps": 7}, "1:step:1 0:epoch:2 0:step:2"),
        extra("", {"dataloader_num_workers": 1, "save_strategy": "epoch", "load_best_model_at_end": True}, "1:step:2 0:save:4 0:step:9"),
        extra("oldest", {"max_steps": 10, "ignore_data_skip": True}, "1:step:2 1:update:3 0:save:10"),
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("packages", "package", "faults"),
    [
        ("trackers", "lightning.pytorch", "0:step:2 0:saved:6 1:step:7:raise 0:evaluation:8 0:step:12"),
        ("oldest trackers", "pytorch_lightning", "0:save:4 1:step:5 0:evaluation:16"),
        extra("trackers", "pytorch_lightning", "0:step:4 0:save:9 0:save:12 1:step:13"),
        extra("oldest trackers", "lightning.pytorch", "0:step:4 0:saved:6 1:evaluation:8"),
    ],
)
def test_lightnings_command_line_leaves_what_an_undisturbed_one_does(run, packages, package, faults):
    expected = "final.pt", "lightning_logs/version_0/metrics.csv", "tensorboard 0", "wandb 0"
    env = environment(*packages.split(), PACKAGE=package)
    compare(run, [LIGHTNING, "fit", loggers(package)], faults, env, expected=expected)
