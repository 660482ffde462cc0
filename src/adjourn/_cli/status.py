"""`adjourn status`: lists this user's jobs on this machine, or shows the ranks of one job.

The list comes from `_launch/registry.py`. For one job, the command asks its launcher over the
control socket. It does not import torch.
"""

import collections
import json
import shlex
import time
from collections.abc import Sequence
from typing import Any

from adjourn._cli.parser import Parser
from adjourn._control import variables
from adjourn._control.channel import Channel
from adjourn._control.messages import StatusReply, StatusRequest
from adjourn._launch import registry
from adjourn._launch.registry import ListedJob, ListedProcess
from adjourn._model import codec, rank_sets, render
from adjourn._model.cause import UsageError
from adjourn._model.rank_status import WAITING, RankStatus
from adjourn._os import console
from adjourn._os.memory import private_bytes as private_memory

_ANSWER_SECONDS = 4.0
_EXACT_SHARES = 16  # for more ranks, the shares are rounded so that they fit on a few lines


def memory(members: Sequence[ListedProcess]) -> str:
    """Returns the total memory of these processes as text, with their GPU memory if it is known."""
    text = f"{sum(member.memory for member in members) >> 20} MiB"
    if any(member.gpu_memory is not None for member in members):
        text += f", GPU {sum(member.gpu_memory or 0 for member in members) >> 20} MiB"
    return text


def command(entry: ListedJob) -> str:
    """Returns a job's command line, shortened for display."""
    return render.shorten(shlex.join(entry.record.command if entry.record else ()), 120)


def warn_of_unreadable(entries: list[ListedJob]) -> None:
    for entry in entries:
        if entry.record is None and not entry.alive:
            console.say(f"warning: the record in {entry.folder} is unreadable, so it is left alone")


def _as_json(entry: ListedJob) -> dict[str, Any]:
    assert entry.record
    return {
        "pid": entry.record.launcher.pid,
        "command": entry.record.command,
        "started": entry.record.started,
        "spare": registry.is_spare(entry.folder),
        "processes": [
            {
                "pid": m.process.pid,
                "name": m.name,
                "memory": m.memory,
                "gpu_memory": m.gpu_memory,
                "standby": m.standby is not None,
            }
            for m in entry.members
        ],
    }


def _standbys(standbys: Sequence[registry.StandbyRecord], is_spare: bool) -> list[str]:
    """Returns one line for each state that a standby is in, with the ranks and their memory."""
    by_state = collections.defaultdict(list)
    for each in standbys:
        paused = f"ready, paused at {each.location}" if each.location else "ready"
        by_state[paused if each.is_ready else "loading"].append(each)
    lines = []
    for state, alike in by_state.items():
        size = sum(private_memory(each.process) for each in alike) >> 20
        who = ("local " if is_spare else "") + rank_sets.name(each.rank for each in alike)
        lines.append(f"standby{'s' if len(alike) > 1 else ''} for {who}: {state}, {size} MiB")
    return lines


def _duration(seconds: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _listing(as_json: bool) -> str:
    """Returns the output without a pid: the running jobs, and the processes that dead ones left."""
    entries = registry.find_jobs()
    warn_of_unreadable(entries)
    running = [entry for entry in entries if entry.record and entry.alive]
    dead = [entry for entry in entries if entry.record and not entry.alive and entry.members]
    if as_json:
        return json.dumps({"jobs": [*map(_as_json, running)], "leftovers": [*map(_as_json, dead)]})
    lines = []
    for entry in running + dead:
        assert entry.record
        is_spare = registry.is_spare(entry.folder)
        state = f"running for {_duration(time.time() - entry.record.started)}"
        state += ", a spare node" if is_spare else ""
        size = f"{len(entry.members)} processes, {memory(entry.members)}"
        lines.append(f"job {entry.record.launcher.pid}: {state if entry.alive else 'dead'}, {size}")
        lines.append(f"  {command(entry)}")
        lines += render.indent(_standbys([m.standby for m in entry.members if m.standby], is_spare))
        for member in () if entry.alive else entry.members:
            lines.append(f"  left {member.process.pid} ({member.name}): {memory([member])}")
    if dead:
        lines.append("`adjourn reap` ends what dead jobs left.")
    return "\n".join(lines) or "No jobs are running, and nothing is left over."


def _ask(pid: int) -> tuple[StatusReply | None, list[registry.StandbyRecord]]:
    """Asks the launcher `pid` about its ranks, and returns its reply and its standbys.

    The reply is None for a spare node, which has no ranks. Raises `UsageError` if there is no such
    launcher, or if it does not answer.
    """
    for folder in registry.folders():
        record = registry.read(folder)
        if record and record.launcher.pid == pid and registry.is_alive(folder, record):
            if registry.is_spare(folder):
                return None, registry.read_standbys(folder)
            try:
                channel = Channel.connect(variables.socket_path(folder), StatusReply)
                channel.socket.settimeout(_ANSWER_SECONDS)
                channel.send(StatusRequest())
                reply = next(iter(channel))
                assert isinstance(reply, StatusReply)
                return reply, registry.read_standbys(folder)
            except (OSError, StopIteration):
                raise UsageError(
                    f"job {pid} does not answer. It may be stopped, or between attempts."
                ) from None
    raise UsageError(f"{pid} is not the launcher of a job of yours. `adjourn status` lists them.")


def _wait_shares(statuses: Sequence[RankStatus]) -> list[str]:
    """Returns lines that group the ranks by the share of their time that they wait for others."""
    step = 1 if len(statuses) <= _EXACT_SHARES else 10
    by_percent = collections.defaultdict(list)
    for each in statuses:
        if each.wait_share is not None:
            by_percent[round(100 * each.wait_share / step) * step].append(each.rank)
    lines = [f"{n:3}%  {rank_sets.name(ranks)}" for n, ranks in sorted(by_percent.items())]
    return ["recent time spent waiting for other ranks:", *render.indent(lines)] if lines else []


def _ranks(pid: int, as_json: bool) -> str:
    """Returns the output for one job. The text groups the ranks with the same state and stack."""
    reply, standbys = _ask(pid)
    answer, is_spare = reply or StatusReply(0, 0, ()), reply is None
    statuses = [s for s in (codec.decode(RankStatus, text) for text in answer.ranks) if s]
    if as_json:
        names = "rank", "host", "pid", "state", "call", "location", "waited", "last", "stack"
        rows = [
            {name: getattr(status, name) for name in (*names, "wait_share")} for status in statuses
        ]
        facts: dict[str, Any] = {"pid": pid, "world_size": answer.size, "restarts": answer.restarts}
        spares = {"spare": is_spare, "spares": answer.spares}
        waiting = [
            {"rank": s.rank, "pid": s.process.pid, "ready": s.is_ready, "location": s.location}
            for s in standbys
        ]
        kept = {"step": answer.kept_step, "protected": not answer.kept_gap, "gap": answer.kept_gap}
        facts["keep"] = None if answer.kept_step is None else kept
        return json.dumps({**facts, "ranks": rows, "standbys": waiting, **spares})
    if is_spare:
        return "\n".join([f"job {pid}: a spare node", *_standbys(standbys, is_spare)])
    by_rank = {status.rank: status for status in statuses}
    lines = [f"job {pid}: {answer.size} ranks, {answer.restarts} restarts"]
    if answer.kept_step is not None:
        protection = f"not protected: {answer.kept_gap}" if answer.kept_gap else "protected"
        lines.append(f"keep(): step {answer.kept_step}, {protection}")
    for members in render.grouped(statuses, lambda s: str((s.state, s.stack))).values():
        first, alike = by_rank[members[0]], [by_rank[member] for member in members]
        state = first.state
        if state == WAITING:
            state += f" for {_duration(max(status.waited for status in alike))}"
        place = f" in {first.place}" if first.call else f" {first.place}"
        lasts = sorted({status.last for status in alike if status.last})
        last = f"; last collective: {', '.join(lasts[:3])}" if lasts else ""
        lines.append(f"{rank_sets.name(members)}: {state}{place.rstrip()}{last}")
        lines += render.indent(first.stack)
    if missing := set(range(answer.size)) - by_rank.keys():
        lines.append(f"{rank_sets.name(missing)}: no answer from their machine")
    lines += [*_wait_shares(statuses), *_standbys(standbys, is_spare)]
    return "\n".join([*lines, *(f"spare node on {host}" for host in answer.spares)])


def main(arguments: list[str]) -> int:
    parser = Parser(prog="adjourn status")
    parser.add_argument("pid", nargs="?", type=int, help="a launcher, whose ranks to show")
    parser.add_argument("--json", action="store_true", help="print JSON")
    given = parser.parse_args(arguments)
    text = _listing(given.json) if given.pid is None else _ranks(given.pid, given.json)
    print(render.printable(text))
    return 0
