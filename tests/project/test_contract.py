"""`_torch/contract.py` lists all that we borrow, the installed versions have it, and a miss is told."""

import ast
import collections
import importlib
import importlib.util
import mmap
import os
import re
import sys
from pathlib import Path

import pytest
from harness import ROOT
from tuning_jobs import environment

import adjourn
from adjourn._torch import contract, errors, patch

SOURCE = ROOT / "src" / "adjourn"
FEATURES = {name: each for name, each in vars(contract).items() if type(each) is contract.Feature}
LIBRARIES = sorted({each.library for each in FEATURES.values()} | {"pytorch_lightning"})


def rendezvous_handler():
    from torch.distributed import HashStore
    from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, dynamic_rendezvous

    backend = c10d_rendezvous_backend.C10dRendezvousBackend(store := HashStore(), "job")
    make = dynamic_rendezvous.DynamicRendezvousHandler.from_backend
    return make("job", store, backend, 1, 1, local_addr="127.0.0.1")


def trainer_of(library, folder):
    if library == "transformers":
        import torch
        import transformers

        arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
        return transformers.Trainer(torch.nn.Linear(1, 1), arguments)
    package = importlib.import_module(library)
    return package.Trainer(accelerator="cpu", logger=False, default_root_dir=folder)


def has_text(path, text):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return data.find(text.encode()) >= 0


def lacking(library, folder):
    """What the installed version of the library lacks, of all its entries."""
    home = Path(importlib.import_module(library).__file__).parent
    features = [
        each for each in FEATURES.values() if each.library == library.removeprefix("pytorch_")
    ]
    if library == "pytorch_lightning":
        features = map(contract.for_pytorch_lightning, features)
    found = []
    for feature in features:
        entries = [each for each in feature.entries if contract.applies(each, library)]
        for kind, owner, names, *_ in entries:
            if kind == contract.FILES:
                found += [name for name in names.split() if not (home / name).exists()]
            elif kind == contract.TEXT:
                files = (each for each in home.glob(owner) if each.stat().st_size)
                found += [] if any(has_text(each, names) for each in files) else [names]
            elif kind != contract.LIVE:
                importlib.import_module(owner.partition(":")[0])
        live = None
        if any(each.kind == contract.LIVE for each in entries):
            live = rendezvous_handler() if library == "torch" else trainer_of(library, folder)
        found += contract.missing(feature, live, is_strict=True) + contract.missing(feature, live)
    return [*dict.fromkeys(found)]


def decline_without_a_name(library):
    """Takes away a name that only a resume uses, and starts the library's adapter."""
    from adjourn._keep.adapter import TrainerOptions

    trainer = trainer_of(library, "out")
    if library == "transformers":
        del type(trainer.state).load_from_json
        kept = importlib.import_module("adjourn.transformers").kept
        kept(TrainerOptions(is_flag=True), lambda trainer: print("it trains on"), trainer)
    else:
        del trainer.fit_loop._last_train_dl_reload_epoch
        with pytest.raises(adjourn.AdjournError) as refusal:
            importlib.import_module("adjourn.lightning").Keep().setup(trainer, None, "fit")
        print(refusal.value)


def check_in_a_process(run, libraries, *apart):
    """Runs this file, which keeps the frameworks out of the process that runs the other tests."""
    env = environment(*apart)
    env["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'tests'}"
    job = run.start(sys.executable, __file__, *libraries, env=env).ends(0)
    job.says(*(f"{each} lacks []" for each in libraries))
    if "transformers" in libraries:
        job.says("TrainerState.load_from_json; upgrade adjourn", "it trains on")
    if "pytorch_lightning" in libraries:
        job.says("state cannot be kept", "lacks fit_loop._last_train_dl_reload_epoch; upgrade")


def test_the_installed_versions_have_every_entry_and_an_adapter_declines_without_one(run):
    check_in_a_process(run, [each for each in LIBRARIES if importlib.util.find_spec(each)])


@pytest.mark.slow
def test_so_do_the_oldest_frameworks_and_those_that_are_installed_apart(run):
    libraries = "transformers", "lightning", "pytorch_lightning", "deepspeed", "wandb"
    check_in_a_process(run, libraries, "oldest", "deepspeed", "trackers")


# The table and the source name the same things.

# `_check` reads the names in a user's script, and these two use Python's and pytest's.
UNSCANNED = "_check/", "_os/internals.py", "_launch/spawn/pytest_plugin.py", "_torch/contract.py"
OF_PYTHON = set(
    "_exit _replace _asdict _fields _reconstructor _bootstrap _frozen_importlib _collections_abc "
    "__cxa_current_exception_type _ZSt13set_terminatePFvvE".split()
)
# The ends of metrics' names, cgroup counters, opcodes and the variants of collectives.
NO_NAMES = set(
    "_total _file _IF_ _AND_CLEAR _base _oop _into_tensor _tensor _single _coalesced".split()
)
# What we wrap in Python and in adjourn itself.
NOT_A_LIBRARYS = {"exit", "__import__", "allows"}
DUNDERS_OF_TORCH = r"__(tensor_\w+|create_chunk_list)__"
PRIVATE = re.compile(rf"_[A-Za-z]\w*|{DUNDERS_OF_TORCH}")
TREES = {
    name: ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
    if not (name := path.relative_to(SOURCE).as_posix()).startswith(UNSCANNED)
}
ENTRIES = [entry for feature in FEATURES.values() for entry in feature.entries]
LISTED = {word for each in ENTRIES for word in re.findall(r"\w+", f"{each.owner} {each.names}")}


def strings(tree):
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [node.value for node in constants if type(node.value) is str and node not in docstrings]


def is_on_self(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


def defined(tree):
    """The names of the functions, classes, variables and own attributes that a file makes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and is_on_self(node)):
                yield getattr(node, "id", None) or node.attr


def mentioned(tree):
    """The attributes, the imports from other packages, and the words in strings."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", ""), *(each.name for each in node.names)]
            if not ".".join(names).lstrip(".").startswith("adjourn"):
                yield from ".".join(names).split(".")
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
    for text in strings(tree):
        if not text.startswith(("adjourn.", "_adjourn")):
            yield from re.findall(r"\w+", text)


def test_every_private_name_of_another_library_is_listed():
    """A name counts as ours if its own folder defines it."""
    ours = collections.defaultdict(set, {"_probe": set(defined(TREES["_keep/snapshots.py"]))})
    for file, tree in TREES.items():
        ours[file.partition("/")[0]].update(defined(tree))
    packages, unlisted = {path.name for path in SOURCE.iterdir()}, {}
    for file, tree in TREES.items():
        names = set(filter(PRIVATE.fullmatch, mentioned(tree))) - ours[file.partition("/")[0]]
        if names := names - LISTED - OF_PYTHON - NO_NAMES - packages:
            unlisted[file] = names
    assert not unlisted, f"add these to contract.py: {unlisted}"


def test_every_function_that_we_wrap_by_name_is_listed():
    targets = {
        each.value
        for tree in TREES.values()
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and re.search(r"\b_?wrap(ped)?$", ast.unparse(call.func))
        for each in call.args
        if isinstance(each, ast.Constant) and str(each.value).isidentifier()
    }
    assert len(targets) > 20 and targets - NOT_A_LIBRARYS - LISTED == set()


def test_every_entry_and_every_feature_is_used():
    words = {each for tree in TREES.values() for each in mentioned(tree)}
    texts = "\n".join(each for tree in TREES.values() for each in strings(tree))
    texts += contract.GLOO_INIT_KEY + (SOURCE / "_torch" / "backends.py").read_text()  # has bytes
    recognisers = errors.is_broken_connection, errors.is_timeout, errors.is_missing_group

    def is_used(entry, name):
        if entry.kind == contract.TEXT:
            samples = RuntimeError(name), RuntimeError(f"gloo {name}")
            return (
                name in words
                or name in texts
                or any(ask(e) for ask in recognisers for e in samples)
            )
        return words.issuperset(re.findall(r"\w+", name.removesuffix(".py")))

    unused = [
        name
        for entry in ENTRIES
        if entry.kind != contract.TAKES  # those are passed by position
        for name in ([entry.names] if entry.kind == contract.TEXT else entry.names.split())
        if not is_used(entry, name)
    ]
    assert not unused, f"remove these from contract.py: {unused}"
    by_class = [*contract.KEEP_BY_CLASS.values()]
    unchecked = {name for name, each in FEATURES.items() if not (name in words or each in by_class)}
    # The table says for each of these why no check at the start is needed, or possible.
    assert unchecked == {
        "ERRORS",
        "LAUNCH_HOOKS",
        "NCCL_RECORDER",
        "NUMA",
        "PRELOAD",
        "WORKER_DEATHS",
    }


# What a miss gives.


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(contract.console, "say", lines.append)
    monkeypatch.setattr(contract, "_warned", set())
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    return lines


def test_a_patch_without_a_target_is_never_skipped_in_silence(said):
    class Owner: ...

    with pytest.raises(AttributeError), patch.wrapped(Owner, "gone", print):
        pass
    with patch.wrapped(Owner, "gone", print, is_optional=True):
        assert said == []
    with contract.wrapped(contract.HOST_READS, Owner, "gone", print):
        assert len(said) == 1 and "It lacks gone;" in said[0]


def test_a_diagnosis_warns_once_at_its_start_and_goes_on(said, monkeypatch):
    from torch.nn.parallel import DistributedDataParallel

    from adjourn._torch import ddp

    monkeypatch.delattr(DistributedDataParallel, "_check_reducer_finalized")
    for _ in range(2):
        with ddp.Models().watching():
            assert len(said) == 1 and "_check_reducer_finalized; upgrade adjourn" in said[0]


def test_a_rename_in_elastic_does_not_turn_spares_off_in_silence(said, monkeypatch):
    from torch.distributed.elastic.rendezvous import dynamic_rendezvous

    from adjourn._torch import elastic

    monkeypatch.setattr(dynamic_rendezvous, "pickle", dynamic_rendezvous.pickle)
    handler = rendezvous_handler()
    del handler._state_holder.state.redundancy_list
    elastic.replace_state_format(handler)
    assert elastic.Participants.of(handler) is None
    elastic.replace_state_format(handler := rendezvous_handler())
    assert elastic.Participants.of(handler)
    assert len(said) == 1 and "no spares" in said[0] and "redundancy_list" in said[0]


def test_keep_refuses_at_its_start_for_a_name_that_only_a_resume_uses(monkeypatch):
    import torch

    monkeypatch.delattr(torch.serialization, "_open_zipfile_writer_file")
    with pytest.raises(adjourn.AdjournError, match=r"lacks .*_open_zipfile_writer_file.*; upgrade"):
        adjourn.keep(model=torch.nn.Linear(1, 1))


def test_keep_needs_the_names_for_a_class_only_if_it_finds_one(monkeypatch):
    import torch
    from torch.nn.parallel import DistributedDataParallel

    from adjourn._keep import start

    monkeypatch.delattr(DistributedDataParallel, "_get_ddp_logging_data")
    start._require_private_names([inner := torch.nn.Linear(1, 1)])
    inner.__class__ = DistributedDataParallel
    with pytest.raises(contract.MissingName, match="_get_ddp_logging_data"):
        start._require_private_names([torch.nn.Sequential(inner)])


def test_a_tools_wrapper_that_hides_a_name_is_no_false_alarm(monkeypatch):
    from torch.distributed import distributed_c10d
    from torch.utils.data import dataloader

    kind = dataloader._MultiProcessingDataLoaderIter
    for name in [name for name, each in vars(kind).items() if callable(each)]:
        monkeypatch.setattr(kind, name, lambda self: None)
    monkeypatch.setattr(distributed_c10d, "send", lambda *args, **kwargs: None)
    for feature in contract.LOADER_WORKERS, contract.TRANSFERS:
        assert contract.missing(feature, is_strict=True) and not contract.missing(feature)


def test_the_methods_of_keep_that_a_drill_times_exist():
    from adjourn._keep.budget import Budget
    from adjourn._probe import kept

    for (module, kind, _), names in kept.TIMED.items():
        own = vars(getattr(importlib.import_module(f"adjourn._keep.{module}"), kind))
        assert own.keys() >= set(names), kind
    assert "allows" in vars(Budget)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        names = lacking(each, "out")
        print(each, "lacks", names, "in", contract.version_of(each), flush=True)
    for each in {"transformers", "pytorch_lightning"}.intersection(sys.argv):
        decline_without_a_name(each)
