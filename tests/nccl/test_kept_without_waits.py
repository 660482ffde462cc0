"""How often `keep()` has the host wait for the device, and snapshots that overlap the steps."""

import re

import pytest
from kept_jobs import ends_equal, launch
from machine import require

# Each kind of tensor that a note may hold is on the device here. The script itself never waits.
LOOP = """
    import ctypes, gpus
    torch.cuda.set_device(gpus.mine); toy.device = device = torch.device("cuda", gpus.mine)
    dist.init_process_group("nccl")
    def work(keeps):
        model = build()["model"]
        rate = torch.tensor(0.01, device=device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
        scaler = torch.amp.GradScaler(growth_interval=3)
        total, losses, shadow = torch.zeros((), device=device), [], {{"sum": torch.zeros(2, device=device)}}
        inputs = torch.randn(20, 8, 4).to(device)
        state = keeps and adjourn.keep(every={every})
        waits = []
        for step in state.resume(range(20)) if keeps else range(20):
            before = ctypes.CDLL(None).simgpu_waits()
            if keeps and (attempt, step, rank) == {fault}:
                {how}
            optimizer.zero_grad()
            loss = (model(inputs[step]) * rate - 1).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            dist.all_reduce(logged := loss.detach().clone())
            total += logged
            losses.append(loss.detach())
            shadow["sum"].data.add_(1)
            keeps and state.commit()
            waits.append(ctypes.CDLL(None).simgpu_waits() - before)
        found = [total, *losses, shadow["sum"], *model.state_dict().values()]
        return waits, [each.tolist() for each in found] + [scaler.state_dict()]
    (kept, result), (plain, expected) = work(True), work(False)
    say("waits", [ours - theirs for ours, theirs in zip(kept[2:], plain[2:])])
    say("equal" if result == expected else "DIFFERENT")
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(("ranks", "every"), [(1, 5), (2, 10**6)])
def test_a_healthy_step_waits_once_at_most_and_never_with_one_rank(run, ranks, every):
    require(ranks, simulated=True)
    job = launch(run, LOOP.format(every=every, fault=None, how="pass"), ranks=ranks)
    counts = re.findall(r"waits (\[.*\])", ends_equal(job, ranks).never_says("warning: k").output)
    assert counts == [str([ranks - 1] * 18)] * ranks


@pytest.mark.parametrize(
    ("ranks", "how", "resumed"),
    [
        pytest.param(1, "raise OSError('a passing fault')", 13, marks=pytest.mark.extra),
        pytest.param(1, "time.sleep(1), kill()", 10, marks=pytest.mark.extra),
        (2, "time.sleep(1), kill()", 13),
    ],
    ids=["one rank raises", "one rank is killed", "one of two is killed"],
)
def test_notes_that_were_filled_in_later_are_exact(run, ranks, how, resumed):
    require(ranks, simulated=True)
    job = launch(run, LOOP.format(every=5, fault=(0, 13, ranks - 1), how=how), ranks=ranks)
    ends_equal(job, ranks).says(f"resuming at step {resumed} from memory")


def test_a_snapshot_that_the_script_overtakes_is_not_used(run):
    """The weights are swapped out and back around each evaluation, in a way that no version shows."""
    require(1)
    source = """
        import threading
        from adjourn._keep.capture import Capture
        toy.device = torch.device("cuda")
        objects, swapped, copied = build(), threading.Event(), threading.Event()
        weight, copy = objects["model"][0].weight, Capture._copy
        def late(self, *more):
            assert not self.overlaps or swapped.wait(30)
            try:
                copy(self, *more)
            finally:
                copied.set()
        Capture._copy = late
        state = adjourn.keep(**objects, every=2)
        def at(moment, step):
            if (moment, step, attempt) == ("committed", 1, 0):
                weight.data.neg_(), torch.cuda.synchronize(), swapped.set()
                assert copied.wait(30)
                weight.data.neg_()
            (moment, step, attempt) == ("start", 3, 0) and kill()
            (moment, step, attempt) == ("start", 0, 1) and swapped.set()
        train(objects, state, 4, at)
        check(objects, 4)
    """
    ends_equal(launch(run, source, ranks=1), ranks=1).says("resuming at step 0")
