"""Where the log files go."""

import os
import random
import re

import pytest

from adjourn._launch.agent.output import LogLayout
from adjourn._launch.config import LogOptions


@pytest.mark.parametrize("seed", range(30))
def test_log_files_are_laid_out_as_torchrun_does(tmp_path, seed):
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std

    rng = random.Random(seed)
    redirects, tee = (rng.choice(["0", "1", "2", "3", "0:1,2:3", "1:2"]) for _ in range(2))
    shown = rng.choice([None, {0}, {1, 2}])
    root = rng.choice([str(tmp_path)] * 4 + [os.devnull])
    variables = {"TORCHELASTIC_RUN_ID": "job", "TORCHELASTIC_RESTART_COUNT": "2"}

    def result(layout):
        environments = {rank: dict(variables) for rank in range(3)}
        places = vars(layout.reify(environments))
        names = ["stdouts", "stderrs"] + ["tee_stdouts", "tee_stderrs"] * (root != os.devnull)
        return re.sub(r"job_\w{8}", "job", repr([environments, *map(places.get, names)]))

    theirs = DefaultLogsSpecs(root, Std.from_str(redirects), Std.from_str(tee), shown)
    assert result(LogLayout(LogOptions(None, redirects, tee, shown), root, "job")) == result(theirs)
