"""A DDP script with no checkpoint. Three lines keep its state across a restart.

adjourn run --nproc-per-node 4 --max-restarts 1 examples/train.py weights.pt --kill-at 130
"""

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import adjourn


def spirals(count):
    """Points on two interleaved spirals, and the spiral that each lies on."""
    labels = torch.randint(2, (count,))
    radius = torch.rand(count) * 0.9 + 0.1
    angle = radius * 8 + labels * torch.pi
    points = torch.stack([angle.cos(), angle.sin()], dim=1) * radius[:, None]
    return points + 0.02 * torch.randn(count, 2), labels


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("output", help="where the trained weights go")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument(
        "--kill-at", type=int, help="on the first attempt, rank 1 dies after this many steps"
    )
    parser.add_argument("--wait-for", metavar="FILE", help="it dies only once this file exists")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    model = DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    is_victim = rank == 1 and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"

    state = adjourn.keep()
    for step in state.resume(range(args.steps)):
        if is_victim and step == args.kill_at:
            while args.wait_for and not os.path.exists(args.wait_for):
                time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        points, labels = spirals(64)
        loss = nn.functional.cross_entropy(model(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state.commit()
        if rank == 0 and state.step % 50 == 0:
            points, labels = spirals(1000)
            accuracy = (net(points).argmax(dim=1) == labels).float().mean()
            print(f"step {state.step}: loss {loss.item():.3f}, accuracy {accuracy:.1%}")
    if rank == 0:
        torch.save(net.state_dict(), args.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
