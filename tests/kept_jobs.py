"""A small training job for the tests of `keep()`."""

import re

from harness import PRELUDE

# `train` runs the steps, and calls `at(moment, step)` at the moments where a test may strike.
# `check` trains again without `keep()`, and says whether the two agree bit for bit.
TOY = """
import random
from torch import nn

attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
device = torch.device("cpu")
kill = lambda: os.kill(os.getpid(), signal.SIGKILL)

def build(width=16, lr=0.01, shard=False, **ddp):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 3))
    model.to(device)
    if shard:
        from torch.distributed.fsdp import fully_shard
        mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
        fully_shard(model, mesh=mesh)
    elif dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4, **ddp)
    torch.manual_seed(rank)
    random.seed(rank)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

def train(objects, state, steps, at=lambda moment, step: None):
    for step in range(state.step if state else 0, steps):
        at("start", step)
        objects["optimizer"].zero_grad()
        x = (torch.randn(8, 4) * random.random()).to(device)
        (objects["model"](x) - 1).square().mean().backward()
        at("reduced", step)
        objects["optimizer"].step()
        at("updated", step)
        objects["scheduler"].step()
        if state:
            state.commit()
        at("committed", step)

def tensors(objects):
    found = objects["model"].state_dict().items()
    return {name: getattr(each, "to_local", lambda: each)().cpu() for name, each in found}

def check(objects, steps, **settings):
    calm = build(**settings)
    train(calm, None, steps)
    ours, theirs = tensors(objects), tensors(calm)
    say("equal" if all(torch.equal(ours[name], theirs[name]) for name in theirs) else "DIFFERENT")
"""
TOY_PRELUDE = PRELUDE.replace("adjourn; ", "adjourn, toy; from toy import *; ")


def toy_script(run, source, name="train.py"):
    run.write(TOY, "toy.py")
    return run.write(source, name, prelude=TOY_PRELUDE)


def launch(run, source, *flags, restarts=1, **options):
    return run.launch(
        f"--max-restarts={restarts}", "--restart-wait=0", *flags, toy_script(run, source), **options
    )


def ends_equal(job, ranks=2):
    assert job.ends(0).lines.count("equal") == ranks, job.output
    return job.never_says("not exact", "internal error in")


def lines_of_keep(job):
    """Without what every job says: what is kept, the way back, and a check that finds nothing."""
    lines = [line.partition("keep(): ")[2] for line in job.lines if "keep(): " in line]
    news = (line for line in lines if not line.startswith("keeping ") and "was checked" not in line)
    return [re.sub(r"; step \d+ runs again to reach commit[^;]*", "", line) for line in news]


def is_right(job):
    """For a script that judges itself."""
    assert "WRONG" not in job.ends(0).says("RIGHT").output, job.output
    return job.never_says("not exact", "internal error in")
