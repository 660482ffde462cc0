"""In a rank of `adjourn drill`: installs the probe as soon as torch is imported."""

import functools
import os
from typing import Any

from adjourn._control import variables
from adjourn._launch import registry
from adjourn._os import threads
from adjourn._torch import patch

_STANDBYS_START_SECONDS = 3.0  # if none is listed by then, the job has none


@functools.cache
def install() -> None:
    if variables.DRILL_VARIABLE in os.environ:
        patch.after_import("torch", _install_probe)


def _install_probe(torch: Any) -> None:
    from adjourn._model import codec
    from adjourn._probe import probe, records, uploads

    if config := codec.decode(records.Config, os.environ[variables.DRILL_VARIABLE]):
        uploads.switch_off()
        probe.Probe(config, _wait_for_standbys).install()


def _wait_for_standbys(seconds: float) -> None:
    """A real job's faults are hours apart, so its standbys are ready when one comes."""
    listed = functools.partial(registry.read_standbys, os.environ[variables.JOB_VARIABLE])
    if threads.poll(listed, min(seconds, _STANDBYS_START_SECONDS)):
        threads.poll(lambda: all(each.is_ready for each in listed()), seconds)
