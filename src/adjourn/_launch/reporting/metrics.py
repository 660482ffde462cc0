"""A job's counters in Prometheus's text format, for the node exporter's textfile collector."""

import collections
import time
from collections.abc import Mapping
from typing import Any

from adjourn._model import events

SIGNATURE = rb"\A# HELP adjourn_"  # how the file begins

_HELP = {
    "running": "1 until the launcher ends.",
    "updated_timestamp_seconds": "When this file was written.",
    "attempts_total": "Attempts that have begun.",
    "failures_total": "Failures, by the kind of their cause.",
    "restores_total": "Times that keep() has restored the state.",
    "second_copy_missing": "1 while a state that this node keeps has no copy on another node.",
    "stragglers_total": "Stragglers that have been named.",
    "world_size": "Ranks of the latest attempt.",
    "idle_seconds": "Since a rank of this node last completed a collective.",
    "wait_ratio": "The share of its recent time that a rank has waited for others.",
}
_COUNTED = {
    events.ATTEMPT: "attempts_total",
    events.RESTORE: "restores_total",
    events.STRAGGLER: "stragglers_total",
}
# Each starts at zero, since `increase()` does not see the first value of a new series.
_KINDS = "exception", "exit", "signal", "left", "mismatch", "stall", "lost", "repeat", "unsaved"
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def _label(name: str, value: object) -> str:
    text = str(value).encode(errors="replace").decode()
    return f'{name}="{text.translate(_ESCAPES)}"'


class Metrics:
    def __init__(self, run_id: str) -> None:
        self._job = _label("run_id", run_id)
        self._plain: dict[str, float] = dict.fromkeys(_COUNTED.values(), 0)
        self._plain |= {"running": 1, "second_copy_missing": 0}
        self._failures = collections.Counter(dict.fromkeys(_KINDS, 0))
        self._wait_shares: Mapping[int, float] = {}

    def count(self, record: Mapping[str, Any]) -> None:
        event = record["event"]
        if event in _COUNTED:
            self._plain[_COUNTED[event]] += 1
        if event == events.ATTEMPT:
            self._plain |= {"world_size": record["world_size"], "second_copy_missing": 0}
        elif event == events.SECOND_COPY:
            self._plain["second_copy_missing"] = int(record["missing"])
        elif event == events.FAILURE:
            self._failures[record["cause"]["kind"]] += 1
        elif event == events.END:
            self._plain["running"] = 0
        if event in (events.FAILURE, events.END):
            self.measure(None, {})

    def measure(self, idle: float | None, wait_shares: Mapping[int, float]) -> None:
        self._wait_shares = wait_shares
        self._plain.pop("idle_seconds", None)
        if idle is not None:
            self._plain["idle_seconds"] = idle

    def text(self) -> str:
        plain = {**self._plain, "updated_timestamp_seconds": time.time()}
        series: dict[str, Mapping[str, float]] = {name: {"": n} for name, n in plain.items()}
        series["failures_total"] = {f",{_label('kind', k)}": n for k, n in self._failures.items()}
        series["wait_ratio"] = {f",{_label('rank', r)}": n for r, n in self._wait_shares.items()}
        lines = []
        for name, text in _HELP.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [f"# HELP adjourn_{name} {text}", f"# TYPE adjourn_{name} {kind}"]
            for labels, value in series.get(name, {}).items():
                lines.append(f"adjourn_{name}{{{self._job}{labels}}} {round(value, 3)}")
        return "\n".join(lines) + "\n"
