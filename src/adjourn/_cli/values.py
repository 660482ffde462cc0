"""Converts the values of flags from text, as argparse's `type=` functions. This is pure.

Each function refuses a bad value with an `ArgumentTypeError` that says what it expects.
"""

import argparse
import ipaddress
import math
import re
import signal
from collections.abc import Callable
from typing import Any, NoReturn

Reader = Callable[[str], Any]


def _expected(what: str, text: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"expected {what}, not {text!r}")


def matching(pattern: str, expected: str, convert: Reader = str) -> Reader:
    """Returns a reader that requires the text to match `pattern`, and then converts it."""

    def parse(text: str) -> Any:
        if not re.fullmatch(pattern, text.strip(), re.ASCII):
            raise _expected(expected, text)
        return convert(text.strip())

    return parse


def seconds(text: str, least: float = 1e-3) -> float:
    """Reads a finite duration of at least `least` seconds, and caps it at about three years."""
    try:
        if least <= float(text) < math.inf:
            return min(float(text), 1e8)
    except ValueError:
        pass
    raise _expected("a positive number of seconds", text)


def seconds_or_zero(text: str) -> float:
    return seconds(text, 0)


def port(text: str) -> int:
    if not (re.fullmatch(r"\d{1,5}", text.strip(), re.ASCII) and int(text) < 1 << 16):
        raise _expected("a port from 0 to 65535", text)
    return int(text)


def port_range(text: str) -> tuple[int, ...]:
    """Reads FIRST-LAST as those two ports. An empty text gives none."""
    match = re.fullmatch(r"(\d{1,5})-(\d{1,5})", text.strip(), re.ASCII)
    if text and not (match and 0 < int(match[1]) <= int(match[2]) < 1 << 16):
        raise _expected("a range of ports, such as 29600-29699", text)
    return tuple(map(int, match.groups())) if match else ()


def host(text: str) -> str:
    """Reads a host name or an IP address, and removes the brackets of IPv6.

    Only the form is checked, because a name that does not resolve yet may do so later.
    """
    name = re.sub(r"^\[(.+)\]$", r"\1", text.strip())
    try:
        if ":" in name or re.fullmatch(r"(\d+\.){3,}\d+", name):
            ipaddress.ip_address(name)
        elif not re.fullmatch(rb"(\w[\w.-]{0,253})?", name.encode("idna")):
            raise ValueError(name)
    except ValueError:
        raise _expected("a host name or an IP address", text) from None
    return name


def signals(text: str) -> tuple[int, ...]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise argparse.ArgumentTypeError(f"{name!r} is not a signal that can be handled")
    return tuple(signal.Signals[name] for name in names)


def filters(text: str) -> tuple[str, ...]:
    """Reads a comma-separated list, in which `,,` stands for a literal comma."""
    return tuple(part.replace("\0", ",") for part in text.replace(",,", "\0").split(",") if part)


def _settings(text: str) -> dict[str, str]:
    return {
        key.strip(): value.strip() for key, value in (p.split("=", 1) for p in text.split(",") if p)
    }


def refused(text: str) -> NoReturn:
    """Refuses any value, for a flag of torchrun's that adjourn does not support."""
    raise argparse.ArgumentTypeError("adjourn has no such feature")


count = matching(r"\d{1,18}", "a whole number", int)
positive = matching(r"[1-9]\d{0,17}", "a positive whole number", int)
nodes = matching(r"[1-9]\d{0,8}(:[1-9]\d{0,8})?", "N or MIN:MAX")
processes = matching(r"[1-9]\d{0,8}|[a-z]+", "a positive number, auto, cpu or gpu")
streams = matching(r"[0-3]|\d{1,9}:[0-3](,\d{1,9}:[0-3])*", "0 to 3, or a list such as 0:1,1:3")
ranks = matching(r"(\d{1,9}(, ?\d{1,9})*)?", "a list such as 0,1")
pairs = matching(r"([^=,]+=[^,]+(,[^=,]+=[^,]+)*)?", "key=value,key=value", _settings)
binding = matching("node|socket|exclusive|core-complex", "node, socket, exclusive or core-complex")
start_method = matching("spawn|fork|forkserver", "spawn, fork or forkserver")
