"""The model, data and checkpoint that all contenders in `keep_recovery.py` share.

Run by itself, it makes the first step and writes the checkpoint that they start from.
"""

import os
import zlib

import torch
from job import die, note, wait_until_settled
from transformers import AutoConfig, AutoModelForCausalLM

MODEL = "distilbert/distilgpt2"
INTERVAL = int(os.environ["BENCH_INTERVAL"])
BATCH = 1, int(os.environ["BENCH_TOKENS"])  # sequences and tokens, for each rank
CHECKPOINT = os.environ["BENCH_CHECKPOINT"]
FATAL_STEP = 1 + int(os.environ["BENCH_LOST"])
STEPS = FATAL_STEP + 2  # with one more step, a wrongly restored schedule shows in the weights


def make_model(cached=True):
    """The timed jobs ask no server, so that the network adds to no restart."""
    if os.environ["BENCH_TINY"]:
        sizes = {"n_layer": 1, "n_embd": 24, "vocab_size": 512}
        config = AutoConfig.from_pretrained(MODEL, local_files_only=cached, **sizes)
        return AutoModelForCausalLM.from_config(config).train()
    return AutoModelForCausalLM.from_pretrained(MODEL, local_files_only=cached).train()


def make_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)


def state_of(parts):
    return {name: part.state_dict() for name, part in parts.items()}


def load_state(parts, state):
    for name, part in parts.items():
        part.load_state_dict(state[name])


def save_checkpoint(parts, step):
    torch.save({"step": step, **state_of(parts)}, f"{CHECKPOINT}.new")
    os.replace(f"{CHECKPOINT}.new", CHECKPOINT)


def load_checkpoint(parts):
    state = torch.load(CHECKPOINT, mmap=bool(os.environ["BENCH_MMAP"]))
    load_state(parts, state)
    return state["step"]


def loss_of(model, step, rank):
    """The tokens and the dropout depend only on the step and the rank."""
    torch.manual_seed(2 * step + rank)
    tokens = torch.randint(512, BATCH)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def hold_before_fault(attempt, step):
    if (attempt, step) == (0, FATAL_STEP):
        note("held", attempt)
        wait_until_settled(attempt)


def die_if_due(attempt, step, rank):
    if (attempt, step, rank) == (0, FATAL_STEP, 1):
        die(attempt)


def note_weights(model, attempt):
    checksum = 0
    for weight in model.parameters():
        checksum = zlib.crc32(weight.detach().contiguous().numpy(), checksum)
    note("weights", attempt, checksum)


def write_first_checkpoint():
    model = make_model(cached=False)
    optimizer, scheduler = make_optimizer(model)
    loss_of(model, step=0, rank=0).backward()
    optimizer.step()
    scheduler.step()
    save_checkpoint({"model": model, "optimizer": optimizer, "scheduler": scheduler}, step=1)
    with open(CHECKPOINT) as file:
        os.fsync(file)  # or the first contender would share the machine with the write-back


if __name__ == "__main__":
    write_first_checkpoint()
