"""`keep()` under Lightning, the Trainer of transformers, and Accelerate."""

import importlib.util
import shutil
import sys

import pytest
from harness import ROOT, SECONDS, TESTS

PACKAGES = {"lightning": "lightning", "trainer": "transformers", "accelerate": "accelerate"}


def require(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")


def test_importing_adjourn_imports_no_framework(run):
    source = """
        import sys, adjourn
        assert not {"lightning", "pytorch_lightning", "transformers", "accelerate"} & set(sys.modules)
    """
    run.start(sys.executable, run.write(source, prelude="")).ends(0)


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "variant", "ranks"),
    [
        ("trainer", "", 3),
        ("accelerate", "", 3),
        *(
            pytest.param(*each, marks=pytest.mark.extra)
            for each in [
                ("lightning", "", 3),
                ("lightning", "stateful average", 3),
                ("lightning", "stateful sampler checkpoints", 3),
                ("lightning", "stream", 2),
                ("lightning", "workers", 2),
                ("trainer", "checkpoints", 3),
                ("trainer", "stream", 2),
                ("trainer", "workers", 2),
                ("accelerate", "stateful", 3),
                ("accelerate", "seedable", 2),
                ("accelerate", "workers", 2),
            ]
        ),
    ],
)
def test_a_storm_loses_no_step_and_changes_no_bit(run, form, variant, ranks):
    require(PACKAGES[form])
    command = sys.executable, ROOT / "chaos" / "kept.py", form, "--faults=6", "--ranks", ranks
    job = run.start(*command, env={"KEPT_VARIANT": variant, "HF_HUB_OFFLINE": "1"})
    job.ends(0, 2 * SECONDS).says("0 committed steps lost, weights equal")


# `fit(folder, fails_at)` gives the model. Its data are shuffled from the global generator.
COMMON = """
    from torch import nn
    from torch.utils.data import DataLoader

    class Noisy(torch.utils.data.Dataset):
        def __len__(self): return 20
        def __getitem__(self, index): return {"x": torch.full([4], index / 20) + torch.randn(4)}

    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
"""
FITS = {
    "lightning": """
    import PACKAGE as pl
    from adjourn.lightning import Keep

    class Module(pl.LightningModule):
        def training_step(self, batch):
            assert self.global_step != self.fails_at
            return self.net(batch["x"]).square().mean()
        def validation_step(self, batch): self.net(batch["x"])
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            assert self.trainer.estimated_stepping_batches == 9
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def fit(folder, fails_at):
        module = Module()
        module.net, module.fails_at = network(), fails_at
        trainer = pl.Trainer(accelerator="cpu", max_epochs=3, accumulate_grad_batches=2, val_check_interval=2,
                             callbacks=[Keep(folder=folder)] if folder else [], default_root_dir=folder)
        trainer.fit(module, DataLoader(Noisy(), 4, shuffle=True), DataLoader(Noisy(), 4))
        return module
    """,
    "transformers": """
    import adjourn.transformers
    from transformers import Trainer, TrainingArguments

    class Net(nn.Module):
        def forward(self, x):
            assert self.step() != self.fails_at
            return {"loss": self.net(x).square().mean()}

    def fit(folder, fails_at):
        arguments = TrainingArguments("saved", use_cpu=True, num_train_epochs=3, per_device_train_batch_size=4,
                                      gradient_accumulation_steps=2, save_strategy="no", report_to=[])
        net = Net()
        net.net, net.fails_at, net.step = network(), fails_at, lambda: trainer.state.global_step
        trainer = Trainer(net, arguments, train_dataset=Noisy())
        adjourn.transformers.train(trainer, folder=folder) if folder else trainer.train()
        return net
    """,
    "accelerate": """
    from accelerate import Accelerator

    def fit(folder, fails_at):
        accelerator, net = Accelerator(cpu=True), network()
        net, optimizer, loader = accelerator.prepare(
            net, torch.optim.AdamW(net.parameters()), DataLoader(Noisy(), 7, shuffle=True))
        state = folder and adjourn.keep(net=net, optimizer=optimizer, loader=loader, folder=folder)
        for epoch in range(loader.iteration, 3):
            for batch in loader:
                assert not state or state.step != fails_at
                accelerator.backward(net(batch["x"]).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                if state: state.commit()
        return net
    """,
}
ENDING = """
    kept = fit("kept", int(os.environ["FAILS_AT"])).state_dict()
    assert all(torch.equal(kept[name], each) for name, each in fit(None, -1).state_dict().items())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "package",
    [
        "lightning.pytorch",
        pytest.param("pytorch_lightning", marks=pytest.mark.extra),
        pytest.param("transformers", marks=pytest.mark.extra),
        pytest.param("accelerate", marks=pytest.mark.extra),
    ],
)
@pytest.mark.ci_runs(1)
def test_the_next_job_resumes_from_the_folder(run, package):
    """An epoch has three steps, so the second job ends with one."""
    require(package.partition(".")[0])
    fit = FITS.get(package, FITS["lightning"]).replace("PACKAGE", package)
    script = run.write(COMMON + fit + ENDING)
    run.start(sys.executable, script, env={"FAILS_AT": "1"}).ends(1)
    run.start(sys.executable, script, env={"FAILS_AT": "3"}).ends(1).says("resuming at step 1 ")
    run.start(sys.executable, script, env={"FAILS_AT": "8"}).ends(1).says("resuming at step 3 ")
    job = (
        run.start(sys.executable, script, env={"FAILS_AT": "-1"})
        .ends(0)
        .says("resuming at step 8 ")
    )
    job.never_says("not exact", "warning: keep")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize(
    "package",
    ["lightning.pytorch", pytest.param("transformers", marks=pytest.mark.extra), "accelerate"],
)
def test_a_ready_standby_resumes_from_memory(fresh, package):
    require(package.partition(".")[0])
    fit = FITS.get(package, FITS["lightning"]).replace("PACKAGE", package)
    waits = """
    is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    while is_first and not os.path.exists("go"): time.sleep(0.02)
    os.environ["FAILS_AT"] = "4" if is_first else "-1"
    say("trains in", os.getpid())
    """
    job = fresh.adjourn(COMMON + fit + waits + ENDING, "--max-restarts=1", ranks=1)
    (standby,) = fresh.ready_standbys(job, 1)
    (fresh.folder / "go").touch()
    job.ends(0).says("resuming at step 4 from memory", f"trains in {standby.process.pid}")
    job.never_says("not exact")


@pytest.mark.ci_runs(1)
@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformers", "lightning"])
def test_a_folder_of_format_1_opens(run, name):
    """Each sample was left by the script above, when it failed at step 4."""
    require(name)
    shutil.copytree(TESTS / "formats" / f"kept-folder-1-{name}", run.folder / "kept")
    fit = FITS[name].replace("PACKAGE", "lightning.pytorch")
    script = run.write(COMMON + fit + ENDING.replace("torch.equal", "torch.allclose"))
    run.start(sys.executable, script, env={"FAILS_AT": "-1"}).ends(0).says("resuming at step 4 ")


@pytest.mark.slow
def test_train_refuses_another_version_of_transformers(run):
    """A stand-in has the package's name, since the real one takes seconds to import."""
    version = "4.56.2"
    run.write(
        f"__version__ = {version!r}\nclass Trainer:\n  args = None\n  def train(self): ...",
        "transformers.py",
        "",
    )
    source = "import adjourn.transformers, transformers; adjourn.transformers.train(transformers.Trainer())"
    run.python(source).ends(1).says(f"adjourn does not know transformers {version}")
