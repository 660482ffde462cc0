"""Collectives that libraries hide."""

import pytest
from test_check_rules import cases, expect, job

ACCELERATE = """
== under is_main_process
from accelerate import Accelerator
accelerator = Accelerator()
if accelerator.is_main_process:
    accelerator.wait_for_everyone()  # ADJ005
    accelerator.gather_for_metrics([1])  # ADJ005
    accelerator.gather(x)  # ADJ005
    accelerator.reduce(x)  # ADJ005
    accelerator.pad_across_processes(x)  # ADJ005
    accelerator.check_trigger()  # ADJ005
    accelerator.state.wait_for_everyone()  # ADJ005
    with accelerator.main_process_first():  # ADJ005
        accelerator.log({})
    accelerator.save(x, "path")
    accelerator.save_state()
    accelerator.prepare(loader)
    accelerator.end_training()  # ADJ002
== functions
import accelerate
from accelerate.utils import broadcast_object_list, gather_object, set_seed
from accelerate.utils.operations import reduce
state = accelerate.PartialState()
if state.is_local_main_process:
    gather_object([1])  # ADJ005
    broadcast_object_list([1])  # ADJ005
    reduce(x)  # ADJ005
    accelerate.utils.wait_for_everyone()  # ADJ005
    state.local_main_process_first()  # ADJ005
    set_seed(0)
== wherever the object is held
from typing import Optional
from accelerate import Accelerator
def build():
    return Accelerator()
def annotated(engine: Optional[Accelerator]):
    if engine.is_main_process:
        engine.gather(x)  # ADJ005
def passed(engine):
    if engine.is_main_process:
        engine.gather(x)  # ADJ005
def named(accelerator):
    if accelerator.is_main_process:
        accelerator.gather(x)  # ADJ005
def unknown(engine):
    if engine.is_main_process:
        engine.gather(x)
        engine.gather_for_metrics(x)  # ADJ005
class Loop(Base):
    def __init__(self):
        self.engine = build()
    def mean(self):
        return self.accelerator.reduce(x)
    def run(self):
        if self.engine.process_index == 0:
            self.engine.gather(x)  # ADJ005
            self.mean()  # ADJ005
passed(build())
== a class of one's own by the same name
class Accelerator:
    def gather(self, x):
        return x
accelerator = Accelerator()
if rank == 0:
    accelerator.gather(x)
== saving sharded state
from accelerate import Accelerator, FullyShardedDataParallelPlugin
plugin = FullyShardedDataParallelPlugin()
accelerator = Accelerator(fsdp_plugin=plugin)
if accelerator.is_main_process:
    accelerator.save_state()  # ADJ005
== answered by torch's own call
import torch.distributed as dist
if accelerator.is_main_process:
    accelerator.wait_for_everyone()
else:
    dist.barrier()
== answered by another collective
if accelerator.is_main_process:
    accelerator.gather(x)  # ADJ005
else:
    accelerator.wait_for_everyone()  # ADJ005
== a prepared model
net, optimizer = accelerator.prepare(net, optimizer)
if accelerator.is_main_process:
    net(x)  # ADJ005
    accelerator.unwrap_model(net)(x)
== quoted and declared types
from accelerate import Accelerator
def quoted(engine: "Accelerator"):
    if engine.is_main_process:
        engine.gather(x)  # ADJ005
class Loop:
    engine: Accelerator
    def run(self):
        if self.engine.is_main_process:
            self.engine.gather(x)  # ADJ005
== while the others wait outside
with accelerator.main_process_first():
    accelerator.gather(x)  # ADJ005
    accelerator.wait_for_everyone()
== in finally
try:
    train()
finally:
    accelerator.wait_for_everyone()  # ADJ003
"""

LIGHTNING = """
== a module
import lightning as L
class Model(L.LightningModule):
    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero:
            self.all_gather(x)  # ADJ005
            self.all_gather(x, pair)
            self.log("a", x, sync_dist=True)  # ADJ005
            self.log_dict(xs, sync_dist=True)  # ADJ005
            self.log("a", x)
            self.log("a", x, sync_dist=False)
            self.log("a", x, sync_dist=True, rank_zero_only=True)
            self.trainer.strategy.barrier()  # ADJ005
            self.trainer.strategy.reduce(x)  # ADJ005
            self.trainer.save_checkpoint("path")  # ADJ005
== a subclass of a module
from lightning.pytorch import LightningModule
class Base(LightningModule):
    pass
class Model(Base):
    def step(self):
        if self.global_rank == 0:
            self.all_gather(x)  # ADJ005
class Other:
    def step(self):
        if self.global_rank == 0:
            self.log("a", x, sync_dist=True)
== a callback
import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_only
class Saver(pl.Callback):
    @rank_zero_only
    def on_train_end(self, trainer, pl_module):
        trainer.save_checkpoint("path")  # ADJ005
        pl_module.log("a", x, sync_dist=True)  # ADJ005
== a hook that only rank 0 runs
import lightning as L
class Data(L.LightningDataModule):
    def prepare_data(self):
        self.trainer.strategy.barrier()  # ADJ005
class Other:
    def prepare_data(self):
        self.fabric.barrier()
== trainers
from lightning import Trainer
trainer = Trainer(devices=4)
trainer.fit(model)
if trainer.is_global_zero:
    trainer.test(model)  # ADJ005
    trainer = Trainer(devices=1)
    trainer.test(model)
== Fabric
from lightning.fabric import Fabric
class Loop:
    def __init__(self):
        self.runner = Fabric()
    def run(self):
        if self.runner.is_global_zero:
            self.runner.barrier()  # ADJ005
            self.runner.broadcast(x)  # ADJ005
            self.runner.all_reduce(x)  # ADJ005
            self.runner.save("path", state)  # ADJ005
            self.fabric.load("path")  # ADJ005
            self.runner.setup_module(net)  # ADJ005
            self.runner.load_raw("path", net)
            self.runner.log("a", x)
"""

OTHERS = """
== another library's trainer
if rank == 0:
    trainer.save_checkpoint("path")
== metrics
import torchmetrics
from torchmetrics.classification import MulticlassAccuracy
accuracy = MulticlassAccuracy(3).to(device)
both = torchmetrics.MetricCollection([torchmetrics.MeanMetric()])
if rank == 0:
    accuracy(x, y)
    accuracy.update(x, y)
    accuracy.compute()  # ADJ005
    both.compute()  # ADJ005
    rouge.compute()
== metrics in containers
from torchmetrics import MeanMetric
named = torch.nn.ModuleDict({"loss": MeanMetric()})
listed = [MeanMetric() for _ in heads]
if rank == 0:
    named["loss"].compute()  # ADJ005
    for name, metric in named.items():
        metric.compute()  # ADJ005
    for each in listed:
        each.compute()  # ADJ005
== a metric that syncs at each step
from torchmetrics import MeanMetric
mean = MeanMetric(dist_sync_on_step=True)
if rank == 0:
    mean(x)  # ADJ005
== sharded tensors and optimizers
if rank == 0:
    weight.full_tensor()  # ADJ005
    optimizer.consolidate_state_dict()  # ADJ005
== metrics that do not sync
from torchmetrics import MeanMetric, MetricCollection
mean = MeanMetric(sync_on_compute=False)
other = MeanMetric(**options)
both = MetricCollection([mean])
if rank == 0:
    mean.compute()
    other.compute()
    both.compute()
== a metric of one's own, in an attribute
from torchmetrics import Metric
class Score(Metric):
    def compute(self):
        return self.total
class Loop:
    def __init__(self):
        self.score = Score()
    def report(self):
        if rank == 0:
            self.score.compute()  # ADJ005
== a metric's cached result
from torchmetrics import MeanMetric
mean = MeanMetric()
mean.compute()
if rank == 0:
    print(mean.compute())
== distributed checkpoints
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_loader import load
if rank == 0:
    dcp.save(state, checkpoint_id="x")  # ADJ005
    dcp.async_save(state, checkpoint_id="x")  # ADJ005
    dcp.save_state_dict(state, writer)  # ADJ005
    load(state, checkpoint_id="x")  # ADJ005
    dcp.save(state, checkpoint_id="x", no_dist=True)
    dcp.save(state, checkpoint_id="x", process_group=pair)
    dcp.load_state_dict(state, reader, None, 0, True)
    dcp.FileSystemWriter("x")
== state dicts
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
whole = StateDictOptions(full_state_dict=True)
if rank == 0:
    get_model_state_dict(net, options=whole)  # ADJ005
    get_model_state_dict(net)
    set_model_state_dict(net, state, options=StateDictOptions(broadcast_from_rank0=True))  # ADJ005
== FSDP
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
net = FSDP(net)
if rank == 0:
    torch.save(net.state_dict(), "path")  # ADJ005
    get_state_dict(net, optimizer)  # ADJ005
    FSDP.optim_state_dict(net, optimizer)  # ADJ005
    net.parameters()
"""

DDP = """
== forward
net = DDP(torch.nn.Linear(1, 1))
if rank == 0:
    net(x)  # ADJ005
    net.forward(x)  # ADJ005
    net.module(x)
    net.state_dict()
== wrapped under its old name
net = Net()
plain = net
if rank == 0:
    net(x)
if distributed:
    net = DDP(net)
else:
    net = net.cuda()
net = torch.compile(net)
if rank == 0:
    net(x)  # ADJ005
    plain(x)
if hasattr(net, "module"):
    net = net.module
if rank == 0:
    net(x)
== in an attribute
class Loop:
    def __init__(self, net):
        self.net = net
        self.plain = self.net
        self.net = DDP(self.net)
    def sample(self):
        if rank == 0:
            self.net(x)  # ADJ005
            self.plain(x)
== evaluation on rank 0, and then a barrier
@torch.no_grad()
def evaluate(model):
    for x in batches:
        model(x)
net = DDP(net)
for epoch in epochs:
    net(x)
    if rank == 0:
        evaluate(net)  # ADJ005
    dist.barrier()
== evaluation that the next training step answers
net = DDP(net)
for epoch in epochs:
    net(x)
    if rank == 0:
        with torch.no_grad():
            net(x)
== uneven inputs under join
net = DDP(net)
with net.join():
    for x in batches:
        if rank == 0 and x.is_last:
            break
        net(x).backward()
== evaluation without buffers
net = DDP(net, broadcast_buffers=False)
if rank == 0:
    with torch.inference_mode():
        net(x)
dist.barrier()
== a helper that is also given the plain model
def evaluate(model):
    model(x)
net = DDP(net)
evaluate(net)
if rank == 0:
    evaluate(net.module)
"""


@pytest.mark.parametrize("source", cases(ACCELERATE))
def test_accelerate(tmp_path, source):
    expect(tmp_path, {"a.py": source})


@pytest.mark.parametrize("source", cases(LIGHTNING))
@pytest.mark.parametrize("is_old_name", [False, True])
def test_lightning(tmp_path, source, is_old_name):
    if is_old_name:
        source = source.replace("lightning.fabric", "lightning_fabric")
        source = source.replace("lightning.pytorch", "lightning")
        source = source.replace(" lightning ", " pytorch_lightning ")
    expect(tmp_path, {"a.py": source})


@pytest.mark.parametrize("source", cases(OTHERS))
def test_metrics_and_checkpoints(tmp_path, source):
    expect(tmp_path, {"a.py": job(source)})


@pytest.mark.parametrize("source", cases(DDP))
def test_ddp(tmp_path, source):
    wrapper = "from torch.nn.parallel import DistributedDataParallel as DDP\n"
    expect(tmp_path, {"a.py": job(wrapper + source)})
