"""The terms of a job: what its first nodes have in common, and a later launcher must match.

These are the secret and the `Traits`. `admission.py` exchanges the records that are defined here.
"""

import dataclasses
import hashlib
import os
import pwd
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import metadata

from adjourn._control import secret
from adjourn._control.secret import Secret
from adjourn._control.variables import SECRET_VARIABLE
from adjourn._launch.nodes.assignment import Address, Node
from adjourn._model import codec, render
from adjourn._model.program import SCRIPT, Program
from adjourn._os.seal import PUBLIC, Seal

_SHOWN = 200  # characters of a trait, in a message
_NOUNS = {"version": "version of adjourn", "path": "script"}


@dataclass(frozen=True)
class Traits:
    """What one launcher runs, and as whom. In a job's terms, those that differ are empty."""

    version: str = ""
    user: str = ""
    script: str = ""  # without its folder, which may differ from node to node
    path: str = ""
    arguments: str = ""  # a digest, since they may hold a key


@dataclass(frozen=True)
class Terms:
    """What a job shows to any launcher that comes. It is not sealed, except for `traits`."""

    job: str  # random, and so is the job's seal
    has_secret: bool
    version: str = ""
    traits: str = ""
    responders: tuple[Address, ...] = ()  # of some of its nodes; none once it has ended

    def seal(self, own: Secret) -> Seal:
        """Returns the job's seal, if `own` is its secret."""
        return (own.seal if self.has_secret else PUBLIC).derive(f"job {self.job}")

    def with_traits(self, common: Traits, own: Secret) -> "Terms":
        sealed = self.seal(own).close(codec.encode(common), "traits")
        return replace(self, version=common.version, traits=sealed)

    def mismatch(self, ours: Traits, own: Secret) -> str:
        """Returns why a launcher may not join this job, with the next step, or "" if it may."""
        common = codec.decode(Traits, self.seal(own).open(self.traits, "traits") or b"")
        theirs = common or Traits(self.version)
        found = [
            _difference(name, wanted, given)
            for name, wanted in dataclasses.asdict(theirs).items()
            if wanted not in ("", given := getattr(ours, name))
            and not (name == "path" and theirs.script not in ("", ours.script))
        ]
        advice = "If this is a job of its own, give it another --rdzv-id or port"
        if common is None:
            found.insert(0, "it has another secret, as another user's job would")
            advice += f". If it belongs there: {secret.HOW_TO_SHARE}, and start them again"
        elif own.is_required and not self.has_secret:
            found.insert(0, f"it has no secret, and this launcher has {SECRET_VARIABLE}")
        return f"{'; '.join(found)}. {advice}." if found else ""


def _shown(text: str) -> str:
    return render.shorten(render.printable(text), _SHOWN)


def _difference(name: str, wanted: str, given: str) -> str:
    if name == "arguments":
        return "its script has other arguments"
    return f"its {_NOUNS.get(name, name)} is {_shown(wanted)}, not {_shown(given)}"


def _version() -> str:
    try:
        return metadata.version("adjourn")
    except metadata.PackageNotFoundError:  # it runs from its source
        return "unknown"


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # a container may have no name for it
        return str(os.getuid())


def own_traits(program: Program) -> Traits:
    path = os.path.abspath(program.target) if program.kind == SCRIPT else program.target
    arguments = hashlib.sha256(codec.encode(program.arguments).encode()).hexdigest()
    return Traits(_version(), _user(), os.path.basename(path), path, arguments)


def in_common(all_traits: Sequence[Traits]) -> Traits:
    columns = zip(*map(dataclasses.astuple, all_traits), strict=True)
    return Traits(*(values[0] if len(set(values)) == 1 else "" for values in columns))


def remarks(nodes: Sequence[Node], all_traits: Sequence[Traits], has_secret: bool) -> list[str]:
    """Returns what to tell the user of the differences between a job's first nodes."""
    found, has_one_role = [], len({node.role for node in nodes}) == 1
    for name in ("version", "user", "script") if has_one_role else ("version", "user"):
        hosts = {getattr(each, name): n.host for n, each in zip(nodes, all_traits, strict=True)}
        if len(hosts) > 1:
            named = render.first_few([_shown(f"{each} on {at}") for each, at in hosts.items()], 4)
            found.append(f"warning: the nodes differ in their {_NOUNS.get(name, name)}: {named}")
    if not has_secret:
        found.append(
            "note: the nodes share no secret, so others on the network can join this job, read why "
            f"it fails, and end it. {secret.HOW_TO_SHARE}."
        )
    return found
