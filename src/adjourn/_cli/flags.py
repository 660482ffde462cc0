"""The flags of `adjourn run`: all of torchrun's, and a few of our own."""

import argparse
import math
import os
import re
import signal
from collections.abc import Callable
from typing import Any, NoReturn

from adjourn._cli.parser import Parser
from adjourn._model.timeouts import Timeouts


def _matching(
    pattern: str, expected: str, convert: Callable[[str], Any] = str
) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not re.fullmatch(pattern, text.strip(), re.ASCII):
            raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
        return convert(text.strip())

    return parse


def seconds(text: str, least: float = 1e-3) -> float:
    try:
        if least <= float(text) < math.inf:
            return min(float(text), 1e8)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) < 1 << 16):
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)


def _signals(text: str) -> tuple[int, ...]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise argparse.ArgumentTypeError(f"{name} is not a signal that can be handled")
    return tuple(signal.Signals[name] for name in names)


def _filters(text: str) -> tuple[str, ...]:
    return tuple(part.replace("\0", ",") for part in text.replace(",,", "\0").split(",") if part)


def _settings(text: str) -> dict[str, str]:
    return {
        key.strip(): value.strip() for key, value in (p.split("=", 1) for p in text.split(",") if p)
    }


def _refused(text: str) -> NoReturn:
    raise argparse.ArgumentTypeError("adjourn has no such feature")


_count = _matching(r"\d+", "a whole number", int)
_positive = _matching(r"[1-9]\d*", "a positive whole number", int)
_nodes = _matching(r"[1-9]\d*(:[1-9]\d*)?", "N or MIN:MAX")
_processes = _matching(r"[1-9]\d*|[a-z]+", "a positive number, auto, cpu or gpu")
_streams = _matching(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", "0 to 3, or a list such as 0:1,1:3")
_ranks = _matching(r"(\d+(, ?\d+)*)?", "a list such as 0,1")
_pairs = _matching(r"([^=,]+=[^,]+(,[^=,]+=[^,]+)*)?", "key=value,key=value", _settings)

# name, type (None for a switch), default, help. Each is also read from PET_<NAME>.
_FLAGS: list[tuple[str, Callable[[str], Any] | None, str | None, str]] = [
    ("nproc-per-node", _processes, "1", "ranks on this machine: a number, auto, cpu or gpu"),
    ("max-restarts", _count, "0", "how often to start again after a failure"),
    ("module", None, None, "run the program as `python -m` does"),
    ("no-python", None, None, "run the program as a command"),
    ("run-path", None, None, "run the program as a Python script, even with --no-python"),
    ("standalone", None, None, "one machine and a free port, which is the default"),
    ("master-addr", str, None, "the address of node 0"),
    ("master-port", _port, None, "its port; for one machine, any free one by default"),
    ("nnodes", _nodes, "1", "the number of machines: N or MIN:MAX"),
    ("node-rank", _count, "0", "this machine's number, for the static rendezvous"),
    ("rdzv-backend", str, "static", "static, c10d, or a registered handler"),
    ("rdzv-endpoint", str, "", "HOST:PORT of the rendezvous"),
    ("rdzv-id", str, None, "the name of the job"),
    ("rdzv-conf", _pairs, "", "settings of the rendezvous: key=value,..."),
    ("local-addr", str, None, "the address at which other machines reach this one"),
    ("role", str, "default", "the ranks' ROLE_NAME"),
    ("log-dir", str, None, "where log files go"),
    ("redirects", _streams, "0", "send stdout (1), stderr (2) or both (3) to files"),
    ("tee", _streams, "0", "as --redirects, and to the console too"),
    ("log-line-prefix-template", str, "", "before each tee'd line, such as '${hostname}:${rank} '"),
    ("local-ranks-filter", _ranks, "", "show the output of these local ranks only"),
    ("duplicate-stdout-filters", _filters, "", "also keep the tee'd stdout lines with these words"),
    ("duplicate-stderr-filters", _filters, "", "the same for stderr"),
    ("logs-specs", str, None, "a torchrun.logs_specs entry point"),
    ("signals-to-handle", _signals, "SIGTERM,SIGINT,SIGHUP,SIGQUIT", "signals that stop the job"),
    (
        "shutdown-timeout",
        lambda text: seconds(text, 0),
        None,
        "seconds from such a signal to SIGKILL (30)",
    ),
    ("virtual-local-rank", None, None, "show each rank one GPU, with LOCAL_RANK 0"),
    (
        "numa-binding",
        _matching("node|socket|exclusive|core-complex", "a binding mode"),
        None,
        "bind ranks to CPUs near their GPUs",
    ),
    ("monitor-interval", seconds, None, "not needed: failures are seen at once"),
    (
        "start-method",
        _matching("spawn|fork|forkserver", "a start method"),
        None,
        "spawn starts new interpreters (the default); forkserver forks them from one",
    ),
    ("exit-barrier-timeout", seconds, None, "not needed: nodes wait for as long as others live"),
    ("event-log-handler", _matching("null", "null (see --report)"), None, "refused unless null"),
    ("print-completion", _refused, None, "refused"),
    ("report", str, None, "write the outcome to this JSON file"),
    ("hang-timeout", seconds, None, "fail when a rank has waited this many seconds for others"),
    (
        "close-timeout",
        seconds,
        f"{Timeouts.close:g}",
        "seconds from a failure until its ranks are killed",
    ),
    ("node-timeout", seconds, "20", "seconds of silence after which a machine is lost"),
    ("cold", None, None, "start no standbys, so that a restart repeats the imports"),
    (
        "restart-wait",
        lambda text: seconds(text, 0),
        "2",
        "seconds before a restart when an error comes again at once; doubles up to 60 (2)",
    ),
    ("stop-after-repeats", _positive, None, "give up after this many equal failures in a row"),
    ("refill-after", seconds, None, "refill --max-restarts once an attempt has run this long"),
    ("keep-children", None, None, "do not end the processes that ranks leave behind"),
]
_SHORT = {"module": "-m", "redirects": "-r", "tee": "-t"}
# With two spellings, argparse would refuse a script's own `--restart` or `--ref` as ambiguous.
_ONE_SPELLING = {"restart-wait", "stop-after-repeats", "refill-after"}


def parser() -> Parser:
    result = Parser(prog="adjourn run", usage="%(prog)s [flags] program [arguments]")
    for name, kind, default, text in _FLAGS:
        key = name.replace("-", "_")
        given = os.environ.get(f"PET_{key.upper()}")
        options: dict[str, Any] = {"type": kind, "default": given or default, "metavar": "X"}
        if kind is None:
            options = {"action": "store_true", "default": given not in (None, "", "0")}
        other = None if name in _ONE_SPELLING else f"--{key}"
        spellings = dict.fromkeys(filter(None, [_SHORT.get(name), f"--{name}", other]))
        result.add_argument(*spellings, dest=key, help=text, **options)
    result.add_argument("program")
    result.add_argument("arguments", nargs=argparse.REMAINDER)
    return result
