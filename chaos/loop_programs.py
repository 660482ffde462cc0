"""Writes an ordinary training script from a seed, for `loops.py`.

The scripts are put together from the parts that users' own have. Each calls `fault()` wherever a
rank may be stopped, and `finish()` with all that must equal an undisturbed run's.
"""

import random
import textwrap

HEAD = """
import copy, itertools, os, random
import numpy, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
import adjourn
from loop_faults import fault, finish, spoil

dist.is_initialized() or dist.init_process_group("gloo")
rank, results = dist.get_rank(), []

class Noisy(Dataset):
    def __init__(self, size): self.size = size
    def __len__(self): return self.size
    def __getitem__(self, index):
        return torch.arange(4.0).mul(index + 1).sin() + 0.1 * torch.randn(4) * random.random()

class Meter:
    def __init__(self): self.sum, self.count = 0.0, 0
    def add(self, value): self.sum, self.count = self.sum + value, self.count + 1

class Ahead:
    def __init__(self, loader): self.loader = loader
    def __len__(self): return len(self.loader)
    def __iter__(self):
        last = None
        for batch in self.loader:
            batch = batch + 0.01 * torch.randn(1)
            if last is not None: yield last
            last = batch
        yield last

def evaluate(net):
    net.eval()
    with torch.no_grad():
        fault()
        score = sum(net(x).square().mean().item() for x in DataLoader(Noisy(6), 3))
    net.train()
    return score

def evaluate_swapped(net, average):
    raw = copy.deepcopy(net.state_dict())
    SWAP
    score = evaluate(net)
    net.load_state_dict(raw)
    return score

def require_finite(tensor):
    if not tensor.isfinite().all():
        raise FloatingPointError("not finite")

def save(name, **things):
    if rank == 0:
        SAVE
"""
SAVES = [
    "torch.save(things, name)\nfault()",
    'torch.save(things, "draft")\nfault()\nos.replace("draft", name)',
    'with open(name, "wb") as file:\n    fault()\n    torch.save(things, file)',
]
SWAPS = [
    "net.load_state_dict(average.state_dict())",
    "net[0].bias.data.copy_(average[0].bias)",
    "net[3].weight.data[0, 5] += 1",
]
DRAWN = {"torch": "x = torch.randn(4, 4)", "numpy": "x = torch.tensor(rng.random((4, 4))).float()"}
SET_UP = """
torch.manual_seed(phase)
net = nn.Sequential(nn.Linear(4, 8), {norm}, nn.Dropout(0.2), nn.Linear(8, 1))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
average = copy.deepcopy(net)
torch.manual_seed(10 * phase + rank); random.seed(rank)
rng = numpy.random.default_rng(rank)
best, history, done = float("inf"), [], 0
"""
AVERAGE = """
with torch.no_grad():
    for mean, weight in zip(average.parameters(), net.parameters()):
        mean.data.lerp_(weight, 0.1)
"""
RESULT = """
require_finite(net[0].weight)
rate = optimizer.param_groups[0]["lr"]
save(f"final{phase}.pt", weights=net.state_dict(), average=average.state_dict(), rate=rate)
results.append([net.state_dict(), average.state_dict(), rate, best, history, done])
dist.barrier()
"""


def lines(*blocks):
    return "\n".join(block.strip("\n") for block in blocks if block)


def block(head, *body):
    return lines(head, textwrap.indent(lines(*body), "    "))


class Program:
    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.ranks = draw.choice([1, 2, 2, 2, 2, 3])
        self.resumes = draw.random() < 0.5
        self.has_epochs = draw.random() < 0.5
        self.accumulated = draw.choice([1, 1, 2])
        self.is_long = draw.random() < 0.12  # so that a restart skips batches unread
        self.has_folder = draw.random() < 0.4
        self.checks_each_loss = draw.random() < 0.5  # or only now and then, below the commit
        self.steps = 70 if self.is_long else draw.randint(3, 6)  # of an epoch
        self.above, self.below, self.at_end = [], [], []  # the commit, and the epoch's
        self.text = self.script()

    def loop(self, iterable):
        return f"state.resume({iterable})" if self.resumes else iterable

    def loader(self):
        """Gives the set-up of `loader`, and what each epoch begins with."""
        draw, batches = self.draw, self.steps * self.accumulated
        options = draw.choice(["", "", "num_workers=2", "num_workers=2, persistent_workers=True"])
        if draw.random() < 0.5:
            own = draw.choice(["", "generator=torch.Generator().manual_seed(rank), "])
            return f"loader = DataLoader(Noisy({2 * batches}), 2, shuffle=True, {own}{options})", ""
        sampler = f"sampler = DistributedSampler(Noisy({2 * batches * self.ranks}))"
        loader = f"loader = DataLoader(sampler.dataset, 2, sampler=sampler, {options})"
        return lines(sampler, loader), "sampler.set_epoch(epoch)"

    def scatter(self):
        """Puts each chore above the update, on either side of the commit, or at the epoch's end."""
        draw, top = self.draw, []
        period = draw.choice([1, 2, 3]) * (10 if self.is_long else 1)
        save_best = 'save("best.pt", weights=net.state_dict(), best=best, done=done)'
        evaluation = lines(
            f"score = evaluate{draw.choice(['(net)', '(average)', '_swapped(net, average)'])}",
            "history.append(score)",
            block("if score < best:", "best = score", save_best),
        )
        things = "weights=net.state_dict(), optimizer=optimizer.state_dict(), best=best"
        name = draw.choice(['"last.pt"', 'f"step{phase}-{done}.pt"'])
        checkpoint = f"save({name}, {things}, rate=scheduler.get_last_lr(), meter=vars(meter))"
        for chore in evaluation, checkpoint:
            place = draw.choice([top, self.below, *[self.at_end] * self.has_epochs])
            place.append(
                chore if place is self.at_end else block(f"if done % {period} == 0:", chore)
            )
        for chore in "scheduler.step()", AVERAGE, "meter.add(loss.item())", "done += 1":
            places = [self.above, self.below]
            if self.has_epochs and chore == "scheduler.step()":
                places.append(self.at_end)
            place = draw.choice(places)
            place.insert(draw.randint(0, len(place)), chore)
        if not self.checks_each_loss:
            self.below.append(f"if done % {period} == 0: require_finite(loss)")
        return top

    def update(self):
        return lines(
            "optimizer.step()",
            "optimizer.zero_grad()",
            "fault()",
            *self.above,
            "state.commit()",
            "fault()",
            *self.below,
        )

    def backward(self, between=""):
        forward = "loss = (model(x) - x[:, :1]).square().mean()"
        check = "require_finite(loss)" if self.checks_each_loss else ""
        backward = "spoil(loss).backward()"
        return lines("fault()", forward, check, between, "fault()", backward, "fault()")

    def epochs(self, top):
        draw, count = self.draw, self.accumulated
        set_up, begin = self.loader()
        if draw.random() < 0.25:
            set_up = lines(set_up, "loader = Ahead(loader)")
        skips = not self.resumes and draw.random() < 0.3
        skip = f"if i < state.step % {self.steps} * {count} and epoch == first: continue"
        body = lines(
            skip if skips else "",
            block(f"if i % {count} == 0:", *top) if top else "",
            self.backward(),
            block(f"if (i + 1) % {count} == 0:", self.update()),
        )
        inner = block(f"for i, x in {self.loop('enumerate(loader)')}:", body)
        first = "0" if self.resumes else f"state.step // {self.steps}"
        self.at_end.append("history.append(meter.sum)")
        head = f"for epoch in {self.loop(f'range(first, {2 if self.is_long else 3})')}:"
        loop = block(head, begin, "meter = Meter()", inner, "fault()", *self.at_end)
        return set_up, lines(f"first = {first}", loop)

    def plain_steps(self, top):
        draw, total = self.draw, self.steps * (2 if self.is_long else 3)
        set_up, source = "meter = Meter()", draw.choice(["torch", "numpy", "iterator", "cycle"])
        fetch = DRAWN.get(source)
        if not fetch:
            set_up = lines(set_up, self.loader()[0])
        if source == "iterator":
            set_up = lines(set_up, "batches = iter(loader)")
            fetch = (
                "try: x = next(batches)\nexcept StopIteration: x = next(batches := iter(loader))"
            )
        elif source == "cycle":
            turn = (
                'getattr(loader.sampler, "set_epoch", id)(epoch)',
                "yield from loader",
                "epoch += 1",
            )
            cycle = block("def cycle(loader, epoch=0):", block("while True:", *turn))
            set_up, fetch = lines(set_up, cycle, "batches = cycle(loader)"), "x = next(batches)"
        is_ahead = draw.random() < 0.4
        set_up = lines(set_up, fetch if is_ahead else "")
        backward = self.backward(fetch) if is_ahead else lines(fetch, self.backward())
        body = *top, block(f"for _ in range({self.accumulated}):", backward), self.update()
        if self.resumes:
            head = draw.choice([f"range({total})", f"range(done, {total})"])
            return set_up, block(f"for step in {self.loop(head)}:", *body)
        heads = f"for step in range(state.step, {total}):", f"while done < {total}:"
        return set_up, block(draw.choice([*heads, f"while state.step < {total}:"]), *body)

    def script(self):
        draw = self.draw
        top = self.scatter()
        data, loop = (self.epochs if self.has_epochs else self.plain_steps)(top)
        passed = draw.choice(["", "", "model=model, optimizer=optimizer, ", "history=history, "])
        passed += draw.choice(["", "", "every=2, "]) + (
            'folder="../kept"' if self.has_folder else ""
        )
        keep = f"state = adjourn.keep({passed})"
        set_up = SET_UP.format(norm=draw.choice(["nn.Tanh()", "nn.BatchNorm1d(8)"]))
        # Workers that are started above keep() and then stay are named, and not kept.
        above, _, below = data.partition("\nbatches =") if "persistent" in data else (data, "", "")
        training = lines(set_up, above, keep, below and f"batches ={below}", loop, RESULT)
        phases = draw.choice([1, 1, 2])
        if draw.random() < 0.5:
            training = lines(
                block("def train(phase):", training), *(f"train({n})" for n in range(phases))
            )
        else:
            training = block(f"for phase in range({phases}):", training)
        self.turns = phases * self.steps * (2 if self.is_long else 3)
        head = HEAD.replace("SAVE", textwrap.indent(draw.choice(SAVES), " " * 8).strip())
        head = head.replace("SWAP", draw.choice(SWAPS))
        return lines(head, training, "finish(results)") + "\n"
