"""`--keep` under real fine-tuning tools. `make test-tools` installs them, and runs these."""

import json
import sys

import pytest
from harness import BIN, ROOT, free_port
from tuning_jobs import SCRIPTS, compare, environment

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


@pytest.mark.parametrize(
    ("command", "more", "weights"),
    [
        (
            "sft",
            {"use_peft": True, "lora_dropout": 0.1, "lora_target_modules": ["q_proj"]},
            "adapter_model",
        ),
        ("dpo", {}, "model"),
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


def test_grpo_goes_on_between_two_uses_of_one_generation(run):
    env = tiny_llama(run, environment("trl"))
    program = run.folder / run.write(GRPO, prelude=""), run.folder / "model"
    compare(run, program, "1:step:3", env, expected=["out/checkpoint-6/model.safetensors"])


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
