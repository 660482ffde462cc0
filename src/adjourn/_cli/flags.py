"""The flags of `adjourn run`: all of torchrun's, and a few of our own.

`adjourn run`, `adjourn drill` and `adjourn as-torchrun` all parse them here. `values.py` checks
each single value, and `run.py` checks how they combine.
"""

import argparse
import functools
import os
from collections.abc import Collection
from typing import Any, NamedTuple

from adjourn._cli import values
from adjourn._cli.parser import Parser


class _Flag(NamedTuple):
    """One flag. Its value can also come from the environment variable `PET_<NAME>`."""

    name: str
    help: str
    metavar: str = ""  # empty for a switch
    read: values.Reader = str
    default: str | None = None
    unset: str = "none"  # what the help calls a default that is None or empty


# fmt: off
_TORCHRUN = [
    _Flag("nproc-per-node", "ranks on this machine: a number, auto, cpu or gpu",
          "N", values.processes, "1"),
    _Flag("max-restarts", "how often to start again after a failure", "N", values.count, "0"),
    _Flag("module", "run the program as `python -m` does"),
    _Flag("no-python", "run the program as a command"),
    _Flag("run-path", "run the program as a Python script, even with --no-python"),
    _Flag("standalone", "one machine and a free port, whatever address other flags give"),
    _Flag("master-addr", "the address of node 0", "HOST", values.host, unset="this machine"),
    _Flag("master-port", "its port",
          "PORT", values.port, unset="29500, or for one machine a free one"),
    _Flag("nnodes", "the number of machines", "N|MIN:MAX", values.nodes, "1"),
    _Flag("node-rank", "this machine's number, for the static rendezvous", "N", values.count, "0"),
    _Flag("rdzv-backend", "static, c10d, or a registered handler", "NAME", str, "static"),
    _Flag("rdzv-endpoint", "where the nodes meet",
          "HOST[:PORT]", str, "", "--master-addr and --master-port; for c10d, localhost:29400"),
    _Flag("rdzv-id", "the name of the job", "ID", unset="`none`, or with a free port a random one"),
    _Flag("rdzv-conf", "settings of the rendezvous", "KEY=VALUE,...", values.pairs, ""),
    _Flag("local-addr", "the address at which other machines reach this one",
          "HOST", values.host, unset="the one on the route to the rendezvous"),
    _Flag("role", "the ranks' ROLE_NAME", "NAME", str, "default"),
    _Flag("log-dir", "where log files go", "DIR", unset="a temporary folder"),
    _Flag("redirects", "send stdout (1), stderr (2) or both (3) to files; by local rank, 0:1,1:3",
          "STREAMS", values.streams, "0"),
    _Flag("tee", "as --redirects, and to the console too", "STREAMS", values.streams, "0"),
    _Flag("log-line-prefix-template", "before each tee'd line, such as '${hostname}:${rank} '",
          "TEMPLATE", str, "", "[${role_name}${local_rank}]:"),
    _Flag("local-ranks-filter", "show the output of these local ranks only",
          "RANK,...", values.ranks, "", "all"),
    _Flag("duplicate-stdout-filters", "also keep the tee'd stdout lines with these words",
          "TEXT,...", values.filters, ""),
    _Flag("duplicate-stderr-filters", "the same for stderr", "TEXT,...", values.filters, ""),
    _Flag("logs-specs", "a torchrun.logs_specs entry point", "NAME", unset="torchrun's layout"),
    _Flag("signals-to-handle", "signals that stop the job",
          "SIGNAL,...", values.signals, "SIGTERM,SIGINT,SIGHUP,SIGQUIT"),
    _Flag("shutdown-timeout", "from such a signal to SIGKILL",
          "SECONDS", values.seconds_or_zero, unset="30"),
    _Flag("virtual-local-rank", "show each rank one GPU, with LOCAL_RANK 0"),
    _Flag("numa-binding", "bind ranks to CPUs near their GPUs: node, socket, exclusive or "
          "core-complex", "MODE", values.binding),
    _Flag("monitor-interval", "not needed: failures are seen at once",
          "SECONDS", values.seconds_or_zero),
    _Flag("start-method", "spawn starts new interpreters; forkserver forks them from one",
          "METHOD", values.start_method, unset="spawn"),
    _Flag("exit-barrier-timeout", "not needed: nodes wait for as long as others live",
          "SECONDS", values.seconds_or_zero),
    _Flag("event-log-handler", "send the events to this handler of torch elastic's too, such as "
          "console", "NAME", str, "null"),
    _Flag("print-completion", "refused", "SHELL", values.refused),
]
_OURS = [
    _Flag("report", "write the outcome to this JSON file", "FILE"),
    _Flag("hang-timeout", "fail when a rank has waited this long for others",
          "SECONDS", values.seconds, unset="no limit"),
    _Flag("progress-timeout", "fail when no rank has completed a collective for this long",
          "SECONDS", values.seconds, unset="no limit"),
    _Flag("events", "append a line of JSON for each thing that happens",
          "FILE", unset="events.jsonl under --log-dir, if that is given"),
    _Flag("on-failure", "a shell command, which gets each failure as JSON on its standard input",
          "COMMAND"),
    _Flag("metrics", "keep the job's counters in this text file, for Prometheus", "FILE"),
    _Flag("close-timeout", "from a failure until its ranks are killed",
          "SECONDS", values.seconds, unset="10; 30 in a rank's own clean-up; 600 while it saves"),
    _Flag("node-timeout", "silence after which a machine is lost", "SECONDS", values.seconds, "20"),
    _Flag("ports", "listen only on these ports, apart from the rendezvous' own",
          "FIRST-LAST", values.port_range, "", "any free ones"),
    _Flag("health-check", "a shell command; a node on which it fails is left out", "COMMAND"),
    _Flag("cold", "start no standbys, so that a restart repeats the imports"),
    _Flag("restart-wait", "before a restart when an error comes again at once; doubles up to 60",
          "SECONDS", values.seconds_or_zero, "2"),
    _Flag("stop-after-repeats", "give up after this many equal failures in a row",
          "N", values.positive, unset="no limit"),
    _Flag("refill-after", "refill --max-restarts once an attempt has run this long",
          "SECONDS", values.seconds, unset="never"),
    _Flag("keep", "keep the state of transformers' or Lightning's Trainer across restarts"),
    _Flag("keep-every", "take a snapshot of that state at every so many steps; implies --keep",
          "N", values.positive, unset="as often as 1%% of the time allows"),
    _Flag("keep-folder", "also write that state here, for the next job; implies --keep", "DIR"),
    _Flag("keep-children", "do not end the processes that ranks leave behind"),
]
# fmt: on
_SHORT = {"module": "-m", "redirects": "-r", "tee": "-t"}


class _Formatter(argparse.HelpFormatter):
    """A help formatter that lists each flag once, without its spelling with underscores."""

    def _format_action_invocation(self, action: argparse.Action) -> str:
        names = ", ".join(name for name in action.option_strings if "_" not in name)
        return f"{names} {action.metavar or ''}".strip()


def _read(flag: _Flag, variable: str, text: str) -> Any:
    """Converts a flag's value. If a bad value came from `variable`, the error says so."""
    try:
        return flag.read(text)
    except argparse.ArgumentTypeError as error:
        source = f" (from {variable})" if text == os.environ.get(variable) else ""
        raise argparse.ArgumentTypeError(f"{error}{source}") from None


def parser() -> Parser:
    result = Parser(
        prog="adjourn run",
        usage="%(prog)s [flags] PROGRAM [ARGUMENT ...]",
        epilog="Each flag can also be spelled with underscores, or set in the environment: "
        "PET_MAX_RESTARTS=3 for --max-restarts 3.",
        formatter_class=_Formatter,
    )
    for flag in _TORCHRUN + _OURS:
        key = flag.name.replace("-", "_")
        given = os.environ.get(variable := f"PET_{key.upper()}")
        options: dict[str, Any] = {
            "type": functools.partial(_read, flag, variable),
            "default": given or flag.default,
            "metavar": flag.metavar,
            "help": f"{flag.help} (default: {flag.default or flag.unset})",
        }
        if not flag.metavar:
            is_on = given not in (None, "", "0")
            options = {"action": "store_true", "default": is_on, "help": flag.help}
        spellings = filter(None, [_SHORT.get(flag.name), f"--{flag.name}", f"--{key}"])
        result.add_argument(*dict.fromkeys(spellings), dest=key, **options)
    add = result.add_argument
    add("program", metavar="PROGRAM", help="a script; with -m a module, with --no-python a command")
    add("arguments", metavar="ARGUMENT", nargs="*", default=[], help="passed on to the program")
    return result


def _meant_by(name: str) -> _Flag | None:
    """Returns the flag that `name` spells or abbreviates, or None if it is unknown or ambiguous.

    Torchrun's flags are searched first, so that ours never make an abbreviation ambiguous that
    works with torchrun.
    """
    start = name.removeprefix("--").replace("_", "-")
    for flags in _TORCHRUN, _OURS:
        if found := [flag for flag in flags if flag.name.startswith(start)]:
            found = [flag for flag in found if flag.name == start] or found
            return found[0] if len(found) == 1 and not "help".startswith(start) else None
    return None


def split(words: list[str], with_values: Collection[str] = ()) -> tuple[list[str], list[str]]:
    """Splits a command line into the flags, and the program with its arguments.

    Abbreviated flags are returned in full. `with_values` names the calling command's own flags that
    take a value, such as the drill's `--steps`.
    """
    ours, rest = [], list(words)
    while rest and rest[0].startswith("-") and rest[0] != "--":
        name, equals, value = rest.pop(0).partition("=")
        if not name.startswith("--"):
            takes_next = name.lstrip("-m") in ("r", "t")
        elif flag := _meant_by(name):
            name, takes_next = f"--{flag.name}", bool(flag.metavar)
        else:
            takes_next = name in with_values
        ours.append(name + equals + value)
        if takes_next and not equals and rest:
            ours.append(rest.pop(0))
    if "--" in rest[:2]:  # torchrun drops it before the program, and straight after
        rest.remove("--")
    return ours, rest


def parse(words: list[str]) -> argparse.Namespace:
    """Parses the command line of `adjourn run`.

    The program's own arguments are kept from argparse, which would refuse some as ambiguous.
    """
    ours, rest = split(words)
    given = parser().parse_args([*ours, "--", *rest[:1]])
    given.arguments = rest[1:]
    return given
