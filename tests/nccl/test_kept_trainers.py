"""Lightning and the Trainer of transformers, kept on GPUs: with FSDP, and with a loss scaler."""

import importlib.util
import json

import pytest
from kept_jobs import is_right
from machine import CASES, require
from tuning_jobs import compare, environment, extra


def require_frameworks(package):
    require(2, separate=True)
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")


@pytest.mark.parametrize("name", ["lightning_on_a_gpu", "lightning_fsdp_sanity_check"])
def test_lightning(run, name):
    require_frameworks("lightning")
    is_right(run.launch("--max-restarts=1", CASES / f"{name}.py")).says("no step is lost")


TRAINER = """
    import json, transformers
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        def forward(self, x, labels):
            return {"loss": (self.layers(x).squeeze(1) - labels).square().mean()}

    arguments = transformers.TrainingArguments(
        "out", max_steps=8, per_device_train_batch_size=2, learning_rate=0.01, optim="adamw_torch", logging_steps=3,
        eval_strategy="steps", eval_steps=4, eval_on_start=True, save_strategy="no", report_to=[], disable_tqdm=True,
        dataloader_pin_memory=False, **json.loads(sys.argv[1]))
    transformers.set_seed(0)
    net, rows = Net(), [{"x": row, "labels": row.sum()} for row in torch.randn(24, 8)]
    trainer = transformers.Trainer(net, arguments, train_dataset=rows, eval_dataset=rows[:8])
    trainer.train()
    parts = [getattr(each, "to_local", lambda each=each: each)().detach().cpu() for each in trainer.model.parameters()]
    torch.save([parts, trainer.state.log_history], f"rank-{rank}.pt")
"""


@pytest.mark.parametrize(
    "options",
    [
        {"fsdp": "full_shard", "fsdp_config": {"version": 2}},
        extra({"fsdp": "full_shard", "fsdp_config": {"version": 1}}),
        extra({"fp16": True}),
    ],
    ids=["fsdp2", "fsdp1", "fp16"],
)
def test_a_trainer(run, options):
    require_frameworks("transformers")
    program = run.folder / run.write(TRAINER), json.dumps(options)
    faults, expected = "1:step:3 0:evaluation:4", ["rank-0.pt", "rank-1.pt"]
    job = compare(run, program, faults, environment(), "--keep-every=1", expected=expected)
    job.says("resuming at step 3 from memory", "resuming at step 4 from memory")
