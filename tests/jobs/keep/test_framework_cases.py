"""The scripts in cases/frameworks, each of which judges itself."""

import json

import pytest
from harness import TESTS
from kept_jobs import is_right
from tuning_jobs import SCRIPTS, compare, environment, extra

CASES = TESTS / "cases" / "frameworks"
pytestmark = pytest.mark.slow


@pytest.mark.ci_runs(2)
@pytest.mark.parametrize(
    ("name", "arguments", "ranks", "packages"),
    [
        ("trainer_killed_in_save", [], 2, []),
        ("train_with_pinned_transformers", [], 2, ["oldest"]),
        ("lightning_keep_forgets_state", [], 2, []),
        ("lightning_unfreezes_backbone", [], 1, []),
        ("lightning_logs_and_best_model", ["pinned"], 2, []),
        extra("lightning_logs_and_best_model", [], 2, []),
    ],
)
def test_an_adapter_goes_on_at_the_step_of_the_fault(run, name, arguments, ranks, packages):
    command = "--max-restarts=1", CASES / f"{name}.py", *arguments
    job = run.launch(*command, ranks=ranks, env=environment(*packages))
    is_right(job).says("no step is lost").never_says("with --keep, a Trainer goes on")


def test_the_flag_keeps_a_trainer_whose_ranks_start_the_default_way(fresh):
    script = CASES / "trainer_kept_by_a_flag.py"
    fresh.launch("--keep", "--max-restarts=2", script).ends(0).says("resuming at step 12")
    fresh.start_method = "forkserver"
    is_right(fresh.launch(script, "undisturbed"))


def zero(stage, **more):
    """DeepSpeed's own buckets would take gigabytes."""
    sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    if stage == 3:
        sizes |= {"stage3_prefetch_bucket_size": 1000, "stage3_param_persistence_threshold": 10}
        sizes |= {"stage3_gather_16bit_weights_on_model_save": True}
    return {"zero_optimization": {"stage": stage, **sizes}, **more}


BF16, FP16 = {"enabled": True}, {"enabled": True, "loss_scale_window": 3, "initial_scale_power": 14}


@pytest.mark.parametrize(
    "config",
    [
        zero(2),
        extra(zero(3, bf16=BF16)),
        *map(extra, [zero(0), zero(1), zero(1, bf16=BF16), zero(2, fp16=FP16), zero(3)]),
        extra(zero(1, bf16=BF16, data_types={"grad_accum_dtype": "fp32"})),
    ],
    ids=str,
)
def test_deepspeed_in_a_loop_of_ones_own(run, config):
    command = "--max-restarts=1", CASES / "keep_deepspeed_zero.py", json.dumps(config)
    job = run.launch(*command, env=environment("deepspeed", DS_ACCELERATOR="cpu"))
    is_right(job).says("resuming at step 10 from memory")


def test_a_way_of_deepspeeds_that_cannot_be_kept_is_named_at_the_start(run):
    command = "--max-restarts=1", CASES / "keep_deepspeed_zero.py", json.dumps(zero(0, fp16=FP16))
    job = run.launch(*command, env=environment("deepspeed", DS_ACCELERATOR="cpu"))
    is_right(job).says("the state is not kept, and training goes on", "DeepSpeed's FP16_")


@pytest.mark.parametrize("stage", [3, extra(1), extra(2)])
def test_deepspeed_under_a_trainer(run, stage):
    auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    options = {"use_cpu": False, "deepspeed": zero(stage, **auto), "per_device_train_batch_size": 2}
    program = SCRIPTS / "tune_with_trainer.py", json.dumps(options | {"num_train_epochs": 2})
    env = environment("deepspeed", DS_ACCELERATOR="cpu")
    faults, expected = (
        "0:save:6" if stage == 3 else "1:step:2 0:save:6",
        ["final/model.safetensors"],
    )
    job = compare(run, program, faults, env, "--keep-every=1", expected=expected)
    job.says("on each rank", "resuming at step 6 from memory")
