"""Writes one state to disk in several ways, in turns: `keep_folder_job.py MEGABYTES`.

Each way syncs its files. That of `keep()` is what a launcher runs once its ranks have gone.
"""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import torch.distributed.checkpoint as dcp
from job import note
from keep_layers import make_state, timed, update

import adjourn
from adjourn._group import events
from adjourn._keep import folder, folder_writer, serialize

ROUNDS = 7

model, optimizer = make_state(int(sys.argv[1]), "adamw")
state = adjourn.keep(model=model, optimizer=optimizer, every=1)
update(model, optimizer)
state.commit()
tensors = [*model.parameters(), *(t for each in optimizer.state.values() for t in each.values())]


def write_plainly(number):
    with open(f"written/{number}", "wb", buffering=0) as file:
        for tensor in tensors[number :: folder.THREADS]:
            file.write(serialize.bytes_of(tensor))
        os.fsync(file.fileno())


def plain():
    with ThreadPoolExecutor(folder.THREADS) as threads:
        list(threads.map(write_plainly, range(folder.THREADS)))


def keep():
    assert folder_writer.write_newest("written", events.listener.started.saver.memory, bool)


def save(threads):
    whole = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.save(whole, storage_writer=dcp.FileSystemWriter("written", thread_count=threads))


WAYS = {"plain": plain, "keep": keep, "dcp": lambda: save(1), "dcp-threads": lambda: save(8)}
for number in range(1 + ROUNDS):  # the first round only warms the page cache's memory
    for name, write in WAYS.items():
        os.mkdir("written")
        seconds, _ = timed(write)
        if number:
            note(name, 0, seconds)
        shutil.rmtree("written")
        os.sync()
