"""on_gpus.py FRAMEWORK FORM    Trains with checkpoints on NCCL, and prints the final weights.

Unless FORM is `calm`, the last rank raises at one step and is killed at a later one. With `retry`
the training is inside `attempts()`.
"""

import os
import signal
import sys
from pathlib import Path

import gpus
import torch
import torch.distributed as dist
from torch import nn

import adjourn

FRAMEWORK, FORM = sys.argv[1:]
RANK, SIZE, STEPS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), 9
CHECKPOINT = Path(f"{FORM}.checkpoint")


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def make_optimizer(net):
    return torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, foreach=False)


def loss_at(step, model):
    marker = Path(f"{FORM}.struck-{step}")
    if FORM != "calm" and RANK == SIZE - 1 and step in (3, 7) and not marker.exists():
        torch.cuda.synchronize()
        marker.touch()
        if step == 3:
            raise RuntimeError("a passing fault")
        os.kill(os.getpid(), signal.SIGKILL)
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(step * 64 + RANK)).to(gpus.mine)
    return (model(x) - x).square().mean()


def loop(net, model, optimizer, backward=torch.Tensor.backward):
    from torch.distributed.checkpoint import state_dict as states

    whole, first = states.StateDictOptions(full_state_dict=True), 0
    if CHECKPOINT.exists():
        first, weights, moments = torch.load(CHECKPOINT, map_location="cpu")
        states.set_state_dict(
            net, optimizer, model_state_dict=weights, optim_state_dict=moments, options=whole
        )
    for step in range(first, STEPS):
        optimizer.zero_grad()
        backward(loss_at(step, model))
        optimizer.step()
        if step % 2 and (state := states.get_state_dict(net, optimizer, options=whole)):
            if RANK == 0:
                torch.save((step + 1, *state), "draft")
                os.replace("draft", CHECKPOINT)
            dist.barrier()
    return states.get_model_state_dict(net, options=whole)


def open_group():
    torch.cuda.set_device(gpus.mine)
    if not dist.is_initialized():
        dist.init_process_group("nccl", device_id=gpus.mine)


def ddp():
    open_group()
    net = make_net().cuda()
    return loop(net, nn.parallel.DistributedDataParallel(net), make_optimizer(net))


def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    open_group()
    net, mesh = make_net(), init_device_mesh("cuda", (2, 2), mesh_dim_names=("copies", "shards"))
    for module in net[0], net[2], net:
        fully_shard(module, mesh=mesh)
    return loop(net, net, make_optimizer(net))


def accelerate():
    from accelerate import Accelerator

    accelerator, net = Accelerator(), make_net()
    optimizer = make_optimizer(net)
    model, prepared = accelerator.prepare(net, optimizer)
    assert accelerator.device.type == "cuda" and dist.get_backend() == "nccl"
    return loop(net, model, prepared.optimizer, accelerator.backward)


def lightning():
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_net()

        def training_step(self, batch):
            return loss_at(self.global_step, self.net)

        def on_train_batch_end(self, *_):
            if self.global_step % 2 == 0:
                self.trainer.save_checkpoint(CHECKPOINT)

        def configure_optimizers(self):
            return make_optimizer(self)

    off = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    options = {"accelerator": "cuda", "strategy": "ddp", "devices": SIZE, "max_steps": STEPS}
    trainer, module = Trainer(**options, **dict.fromkeys(off, False)), Module()
    data = torch.utils.data.DataLoader(torch.zeros(4 * SIZE * STEPS))
    trainer.fit(module, data, ckpt_path=CHECKPOINT if CHECKPOINT.exists() else None)
    return module.state_dict()


train = globals()[FRAMEWORK]
if FORM == "retry":
    for attempt in adjourn.attempts(2):
        with attempt:
            weights = train()
else:
    weights = train()
torch.save({name: value.cpu() for name, value in weights.items()}, f"{FORM}.weights-{RANK}")
