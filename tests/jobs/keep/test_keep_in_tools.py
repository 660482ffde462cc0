"""`--keep` under fine-tuning tools, and `adjourn as-torchrun` for those that start torchrun."""

import json
import signal
import sys

import pytest
from harness import BIN, ROOT, free_port
from tuning_jobs import SCRIPTS, compare, environment, extra

FAULTS = "1:step:3 0:evaluation:4 0:save:8"
SETTINGS = {
    "output_dir": "out",
    "use_cpu": True,
    "bf16": False,
    "max_steps": 12,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.01,
    "logging_steps": 3,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "save_steps": 4,
    "disable_tqdm": True,
    "report_to": "none",
}


def tiny_llama(run, env, python=sys.executable):
    run.start(python, SCRIPTS / "tiny_llama.py", run.folder, env=env).ends(0)
    return env | {"HF_HOME": str(run.folder / "cache"), "HF_DATASETS_OFFLINE": "1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "more", "weights"),
    [
        (
            "sft",
            {"use_peft": True, "lora_dropout": 0.1, "lora_target_modules": ["q_proj"]},
            "adapter_model",
        ),
        extra("dpo", {}, "model"),
    ],
)
def test_trls_command_line(run, command, more, weights):
    env = tiny_llama(run, environment("trl"))
    more = more | {
        "model_name_or_path": f"{run.folder}/model",
        "dataset_name": f"{run.folder}/{command}",
    }
    (config := run.folder / "config.yaml").write_text(json.dumps(SETTINGS | more))

    def trl():
        ranks = "--multi_gpu", "--num_processes=2", "--main_process_port", free_port()
        return sys.executable, BIN.parent / "trl" / "bin" / "trl", command, *ranks

    expected = f"out/{weights}.safetensors", "out/checkpoint-8/trainer_state.json"
    job = compare(
        run,
        ["--config", config],
        FAULTS,
        env,
        "--start-method=forkserver",
        tool=trl,
        expected=expected,
    )
    job.says(
        "rank 1 (host", "resuming at step 3 from memory; no step is lost", "resuming at step 8"
    )


GRPO = """
    import sys, datasets, trl
    settings = trl.GRPOConfig("out", use_cpu=True, bf16=False, ddp_backend="gloo", max_steps=6, learning_rate=0.01,
        per_device_train_batch_size=2, num_generations=2, num_iterations=2, max_completion_length=6, beta=0.1,
        logging_steps=1, report_to="none", disable_tqdm=True)
    def lengths(completions, **_): return [float(len(each)) for each in completions]
    prompts = datasets.Dataset.from_dict({"prompt": [f"w{number} w1" for number in range(16)]})
    trl.GRPOTrainer(sys.argv[1], lengths, settings, prompts).train()
"""


@pytest.mark.slow
def test_grpo_goes_on_between_two_uses_of_one_generation(run):
    env = tiny_llama(run, environment("trl"))
    program = run.folder / run.write(GRPO, prelude=""), run.folder / "model"
    compare(run, program, "1:step:3", env, expected=["out/checkpoint-6/model.safetensors"])


@pytest.mark.slow
def test_llama_factory(run):
    if not (own := ROOT / ".venv-llamafactory" / "bin").exists():
        pytest.skip("needs LLaMA-Factory, which `make test-tools` installs")
    env = environment(FORCE_TORCHRUN="1", NPROC_PER_NODE="2")
    env = tiny_llama(run, env | {"PATH": f"{own}:{env['PATH']}"}, own / "python")
    more = {
        "model_name_or_path": f"{run.folder}/model",
        "dataset_dir": str(run.folder),
        "dataset": "alpaca",
    }
    more |= {
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "template": "empty",
        "val_size": 0.2,
    }
    (config := run.folder / "config.yaml").write_text(json.dumps(SETTINGS | more))
    tool, expected = (own / "llamafactory-cli", "train"), ["out/adapter_model.safetensors"]
    compare(run, [config], FAULTS, env, tool=lambda: tool, expected=expected)


FAILS_ONCE = """
    dist.init_process_group("gloo")
    say("has", *sys.argv[1:], "and", os.environ["ROLE_NAME"])
    if (rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, "0"):
        raise ValueError("the first cause")
    dist.barrier()
"""
THEIRS = [
    "--standalone",
    "--nproc_per_node=2",
    "--max_restarts",
    "0",
    "--role=tuner",
    "train.py",
    "--role",
    "x",
]
CALLS = (
    "import sys, torch.distributed.run as torchrun; torchrun.run(torchrun.parse_args(sys.argv[1:]))"
)


@pytest.mark.parametrize(
    "tool",
    [
        ["sh", "-c", 'torchrun "$@"; exit $?', "sh"],
        pytest.param([sys.executable, "-m", "torch.distributed.run"], marks=pytest.mark.slow),
        pytest.param([sys.executable, "-c", CALLS], marks=pytest.mark.slow),
    ],
    ids=["command", "module", "function"],
)
def test_adjourn_run_stands_in_for_a_tools_torchrun(run, tool):
    run.write(FAILS_ONCE)
    flags = "--max-restarts=1", "--start-method=forkserver"
    job = run.command("as-torchrun", *flags, *tool, *THEIRS, env=environment()).ends(0)
    job.says(
        "rank 1 (host",
        "ValueError: the first cause",
        "restarting (1 of 1)",
        "has --role x and tuner",
    )


@pytest.mark.slow
def test_sigterm_reaches_the_launcher_through_a_tool_that_calls_torchrun(run):
    run.write('say("waits"); time.sleep(600)')
    job = run.command("as-torchrun", sys.executable, "-c", CALLS, *THEIRS).wait_for("waits", 2)
    job.send(signal.SIGTERM).ends(143)


def test_as_torchrun_needs_a_command(run):
    run.command("as-torchrun", "--keep").ends(2).says("needs a command")
    run.command("as-torchrun", "no-such-tool").ends(2).says("'no-such-tool' is not an executable")
    run.command("as-torchrun", "--keep-every=0", "true").ends(2).says("a positive whole number")
