"""One rank that takes snapshots, is killed and restores: `keep_copy_job.py MEGABYTES KIND`."""

import os
import sys

from job import die, faults_so_far, note
from keep_layers import Memcpy, checksum, make_state, update

import adjourn

SLOTS = 2  # so many snapshots of a process go into pages that it has not mapped yet
STEADY_SNAPSHOTS = 3

megabytes, attempt = int(sys.argv[1]), faults_so_far()
model, optimizer = make_state(megabytes, kind=sys.argv[2])
memcpy = Memcpy(megabytes)

state = memcpy.compare(
    "restore" if attempt else "start",
    attempt,
    lambda: adjourn.keep(model=model, optimizer=optimizer, every=1),
)
if attempt:
    state.commit()  # the way back, with nothing to compute on it
note("checksum.after", attempt, checksum(model, optimizer))

if attempt < int(os.environ["BENCH_FAULTS"]):
    for number in range(SLOTS + STEADY_SNAPSHOTS):
        update(model, optimizer)
        name = "snapshot" if number >= SLOTS else "remapped" if attempt else "new"
        memcpy.compare(name, attempt, state.commit)
    if megabytes <= 1000:
        memcpy.compare("pieces", attempt, memcpy.in_pieces)
    note("checksum.before", attempt, checksum(model, optimizer))
    die(attempt)
