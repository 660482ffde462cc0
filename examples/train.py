"""An ordinary DDP script with checkpoints. It knows nothing of adjourn.

adjourn run --nproc-per-node 4 --max-restarts 1 examples/train.py /tmp/spirals --kill-at 130
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def spirals(count, seed):
    """Points on two interleaved spirals, and the spiral that each lies on."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (count,), generator=generator)
    radius = torch.rand(count, generator=generator) * 0.9 + 0.1
    angle = radius * 8 + labels * torch.pi
    points = torch.stack([angle.cos(), angle.sin()], dim=1) * radius[:, None]
    return points + 0.02 * torch.randn(count, 2, generator=generator), labels


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="where the checkpoint goes")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument(
        "--kill-at", type=int, help="on the first attempt, rank 1 dies at this step"
    )
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    checkpoint = args.folder / "checkpoint.pt"

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    done = 0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        if rank == 0:
            print(f"resuming after step {done}")
    # DDP lays out its buckets anew after the first step, which changes the order of additions.
    # This option keeps the layout, so that a resumed run matches an undisturbed one bit for bit.
    model = DistributedDataParallel(net, find_unused_parameters=True)

    first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    for step in range(done + 1, args.steps + 1):
        if step == args.kill_at and rank == 1 and first_attempt:
            os.kill(os.getpid(), signal.SIGKILL)
        points, labels = spirals(64, seed=step * size + rank)
        loss = nn.functional.cross_entropy(model(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step % 50 == 0 or step == args.steps):
            state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)
            points, labels = spirals(1000, seed=0)
            accuracy = (net(points).argmax(dim=1) == labels).float().mean()
            print(f"step {step}: loss {loss.item():.3f}, accuracy {accuracy:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
