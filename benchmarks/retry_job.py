"""The same job under `adjourn.attempts`."""

import os

from job import train

import adjourn

for attempt in adjourn.attempts(int(os.environ["BENCH_FAULTS"]) + 1, backend="gloo"):
    with attempt as group:
        train(group.attempt)
