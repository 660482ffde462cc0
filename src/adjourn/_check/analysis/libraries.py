"""Lists the collectives that libraries make for their callers, for `adjourn check`.

The tables say which classes, methods and functions communicate. The functions below them take into
account the arguments that turn that off. `objects.py` finds the type of each object.

Each entry was read from the source of torch 2.13, accelerate 1.16, lightning 2.6 or torchmetrics
1.9. A call that communicates only in some set-ups is listed only with what shows that set-up.
"""

import ast
import enum
import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from adjourn._check.analysis.scopes import last_name, words
from adjourn._check.analysis.torch_api import Api, Kind, argument


class Type(enum.Enum):
    """The library objects that the checker tells apart."""

    ACCELERATOR = enum.auto()
    SHARDING_ACCELERATOR = enum.auto()  # made with a DeepSpeed or an FSDP plugin
    STATE = enum.auto()  # PartialState and AcceleratorState
    FABRIC = enum.auto()
    TRAINER = enum.auto()
    LIGHTNING_MODULE = enum.auto()
    DATA_MODULE = enum.auto()
    STRATEGY = enum.auto()
    METRIC = enum.auto()  # or a list, a dict or a collection of them
    STEP_METRIC = enum.auto()  # made with dist_sync_on_step=True
    DDP = enum.auto()
    DDP_WITHOUT_BUFFERS = enum.auto()  # made with broadcast_buffers=False
    FSDP = enum.auto()
    LOCAL = enum.auto()  # one of the above, but set up not to communicate


def _calls(operation: str, *names: str, group: int | None = None) -> dict[str, Api]:
    """Returns table entries for calls that come down to `operation`.

    `group` is the position of their argument for the process group.
    """
    return {name: Api(name, Kind.COLLECTIVE, group, operation) for name in names}


def _optional(calls: dict[str, Api]) -> dict[str, Api]:
    """Returns the same entries, marked as calls that also work without an open group."""
    return {name: replace(api, needs_group=False) for name, api in calls.items()}


def _destroy(name: str, group: int | None = None) -> dict[str, Api]:
    return {name: Api(name, Kind.DESTROY, group, "destroy_process_group", needs_group=False)}


# With gradients, DDP agrees on its buckets and expects a backward pass. Without, it only
# broadcasts the model's buffers, if there are any. An `Api` is compared by identity, so the
# copies below are distinct entries.
FORWARD = Api("DistributedDataParallel.forward", Kind.COLLECTIVE, operation="forward")
INFERENCE = replace(FORWARD)
_FORWARD_WITHOUT_BUFFERS = replace(FORWARD)
_LOCAL_FORWARD = replace(FORWARD, kind=Kind.LOCAL, needs_group=False)
_WITHOUT_SYNC = {FORWARD: INFERENCE, _FORWARD_WITHOUT_BUFFERS: _LOCAL_FORWARD}
COMPUTE = Api("compute", Kind.COLLECTIVE, operation="all_gather", needs_group=False)

_STATE = {
    **_calls("barrier", "wait_for_everyone", "main_process_first", "local_main_process_first"),
    **_destroy("destroy_process_group", 0),
}
_ACCELERATOR = {
    **_calls("barrier", "wait_for_everyone", "main_process_first", "local_main_process_first"),
    **_calls("all_gather", "gather", "gather_for_metrics", "pad_across_processes"),
    **_calls("all_reduce", "reduce", "check_trigger"),
    **_destroy("end_training"),
}
_LIGHTNING = {
    **_calls("barrier", "barrier"),
    **_calls("broadcast_object_list", "broadcast"),
    **_calls("all_gather", "all_gather", group=1),
    **_calls("all_reduce", "all_reduce", group=1),
}
_METHODS = {
    Type.STATE: _STATE,
    Type.ACCELERATOR: _ACCELERATOR,
    Type.SHARDING_ACCELERATOR: _ACCELERATOR | _calls("barrier", "save_state", "load_state"),
    Type.FABRIC: _optional(
        _LIGHTNING
        | _calls("barrier", "save", "load", "rank_zero_first")
        | _calls("DistributedDataParallel", "setup", "setup_module")
    ),
    Type.STRATEGY: _optional(
        _LIGHTNING
        | _calls("all_reduce", "reduce", group=1)
        | _calls("all_reduce", "reduce_boolean_decision")
    ),
    Type.TRAINER: _optional(
        _calls("barrier", "save_checkpoint", "fit", "validate", "test", "predict")
    ),
    Type.LIGHTNING_MODULE: _optional(
        _calls("all_gather", "all_gather", group=1) | _calls("all_reduce", "log", "log_dict")
    ),
    Type.METRIC: {"compute": COMPUTE, **_optional(_calls("all_gather", "sync", group=1))},
    Type.STEP_METRIC: {"compute": COMPUTE, **_optional(_calls("all_gather", "forward", "sync"))},
    Type.DDP: {"forward": FORWARD},
    Type.DDP_WITHOUT_BUFFERS: {"forward": _FORWARD_WITHOUT_BUFFERS},
    Type.FSDP: {
        **_calls("all_gather", "forward", "state_dict"),
        **_calls("all_reduce", "clip_grad_norm_"),
    },
}
# No other library uses these names, so they need no known object.
_OF_ANY_OBJECT = {
    **_calls("barrier", "wait_for_everyone"),
    **_calls("all_gather", "gather_for_metrics", "pad_across_processes", "full_tensor"),
    **_calls("broadcast_object_list", "consolidate_state_dict"),
}
METHOD_NAMES = frozenset(_OF_ANY_OBJECT).union(*_METHODS.values())
# The other ranks wait in a barrier while rank 0 is inside one of these.
RANK_0_FIRST = ("main_process_first", "local_main_process_first", "rank_zero_first")

_ACCELERATE_FUNCTIONS = {
    **_calls("barrier", "wait_for_everyone"),
    **_calls("all_gather", "gather", "pad_across_processes"),
    **_calls("all_gather_object", "gather_object"),
    **_calls("all_reduce", "reduce", "copy_tensor_to_devices", "gather_tensor_shape"),
    **_calls("broadcast", "broadcast", "synchronize_rng_state", "synchronize_rng_states"),
    **_calls("broadcast_object_list", "broadcast_object_list"),
}
_CHECKPOINT = {
    **_calls("save", "save", "async_save"),
    **_calls("save", "save_state_dict", group=2),
    **_calls("load", "load", "load_sharded_optimizer_state_dict"),
    **_calls("load", "load_state_dict", group=2),
}
_STATE_DICT = {
    **_calls("all_gather", "get_state_dict", "get_model_state_dict", "get_optimizer_state_dict"),
    **_calls("broadcast", "set_state_dict", "set_model_state_dict", "set_optimizer_state_dict"),
}
_FSDP = r"torch\.distributed\.fsdp(\.fully_sharded_data_parallel)?\.FullyShardedDataParallel"
_FUNCTIONS = {
    r"accelerate(\.utils(\.(operations|other|random))?)?": _ACCELERATE_FUNCTIONS,
    r"torch\.distributed(\._shard)?\.checkpoint(\.state_dict_(saver|loader)|\.optimizer)?": (
        _optional(_CHECKPOINT)
    ),
    r"torch\.distributed\.checkpoint\.state_dict": _optional(_STATE_DICT),
    _FSDP: {
        **_calls("all_gather", "summon_full_params"),
        **_calls("all_gather", "optim_state_dict", group=3),
        **_calls("all_gather", "full_optim_state_dict", group=4),
    },
    r"torchmetrics\.utilities\.distributed": _calls("all_gather", "gather_all_tensors", group=1),
}

_ANY_LIGHTNING = r"(lightning|pytorch_lightning|lightning_fabric)(\.\w+)*"
_CLASSES = {
    r"accelerate(\.accelerator)?\.Accelerator": Type.ACCELERATOR,
    r"accelerate(\.state)?\.(PartialState|AcceleratorState)": Type.STATE,
    rf"{_ANY_LIGHTNING}\.Fabric": Type.FABRIC,
    rf"{_ANY_LIGHTNING}\.Trainer": Type.TRAINER,
    rf"{_ANY_LIGHTNING}\.LightningModule": Type.LIGHTNING_MODULE,
    rf"{_ANY_LIGHTNING}\.LightningDataModule": Type.DATA_MODULE,
    rf"{_ANY_LIGHTNING}\.(DDP|FSDP|DeepSpeed|ModelParallel|Parallel)?Strategy": Type.STRATEGY,
    r"torchmetrics(?!\.functional|\.utilities)(\.[a-z_\d]+)*\.[A-Z]\w*": Type.METRIC,
    r"torch\.nn\.parallel(\.distributed)?\.DistributedDataParallel": Type.DDP,
    _FSDP: Type.FSDP,
}
ATTRIBUTES = {
    (Type.ACCELERATOR, "state"): Type.STATE,
    (Type.SHARDING_ACCELERATOR, "state"): Type.STATE,
    (Type.FABRIC, "strategy"): Type.STRATEGY,
    (Type.TRAINER, "strategy"): Type.STRATEGY,
    (Type.TRAINER, "lightning_module"): Type.LIGHTNING_MODULE,
    (Type.LIGHTNING_MODULE, "trainer"): Type.TRAINER,
    (Type.LIGHTNING_MODULE, "fabric"): Type.FABRIC,
    (Type.DATA_MODULE, "trainer"): Type.TRAINER,
}
# The methods that wrap a model. Nothing else that they return can be called.
WRAPPERS = {
    Type.ACCELERATOR: ("prepare", "prepare_model"),
    Type.FABRIC: ("setup", "setup_module"),
}
# The type assumed for a variable of unknown value by its name, and a word its file must contain.
USUAL_NAMES = {
    "accelerator": (Type.ACCELERATOR, ""),
    "fabric": (Type.FABRIC, ""),
    "pl_module": (Type.LIGHTNING_MODULE, ""),
    "trainer": (Type.TRAINER, "lightning"),
}
_METRIC_OPTIONS = ("process_group", "dist_sync_fn", "distributed_available_fn")

Written = Callable[[ast.expr | None], ast.expr | None]  # a variable's one value, or else itself


def _may_be(call: ast.Call, keyword: str, value: bool, position: int | None = None) -> bool:
    """True if a call may pass `value` for a switch whose default is the opposite."""
    given = argument(call, position, keyword)
    return given is not None and (not isinstance(given, ast.Constant) or bool(given.value) == value)


def _is_on(call: ast.expr | None, keyword: str) -> bool:
    """True if `call` is a call that passes a literal `True` for the keyword."""
    given = argument(call, None, keyword) if isinstance(call, ast.Call) else None
    return isinstance(given, ast.Constant) and given.value is True


def inside(api: Api, around: Iterable[ast.expr]) -> Api:
    """Returns what a DDP forward becomes under these context managers and decorators.

    Any other call is returned as it is.
    """
    names = set(map(last_name, around)) if api.operation == FORWARD.operation else set()
    if names & {"join", "Join", "join_uneven_inputs"}:  # ranks that are done answer the others
        return _LOCAL_FORWARD
    is_off = names & {"no_grad", "inference_mode", "no_sync"}
    return _WITHOUT_SYNC.get(api, api) if is_off else api


def class_named(dotted: str) -> Type | None:
    """Returns the type of the library class with this dotted name, or None."""
    return next((each for path, each in _CLASSES.items() if re.fullmatch(path, dotted)), None)


def as_made(kind: Type, call: ast.Call, written: Written) -> Type:
    """Returns an object's type given its constructor's arguments, as `LOCAL` for one device."""
    given = {each.arg: written(each.value) for each in call.keywords}
    if kind is Type.ACCELERATOR:
        plugins = [given.get("deepspeed_plugin"), given.get("fsdp_plugin")]
        is_sharding = any(last_name(each).endswith("Plugin") for each in plugins if each)
        return Type.SHARDING_ACCELERATOR if is_sharding else kind
    if kind in (Type.FABRIC, Type.TRAINER):
        devices = given.get("devices") or given.get("gpus")
        is_one = getattr(devices, "value", 0) == 1 or len(getattr(devices, "elts", ())) == 1
        is_one_node = getattr(given.get("num_nodes", ast.Constant(1)), "value", 0) == 1
        return Type.LOCAL if is_one and is_one_node else kind
    if kind is Type.METRIC:
        is_local = _may_be(call, "sync_on_compute", False) or given.keys() & _METRIC_OPTIONS
        if is_local:
            return Type.LOCAL
        return Type.STEP_METRIC if _is_on(call, "dist_sync_on_step") else kind
    if kind in (Type.DDP, Type.FSDP):
        if given.keys() & {"process_group", "device_mesh"} or "NO_SHARD" in words(call):
            return Type.LOCAL  # which ranks take part is not known
        if kind is Type.DDP and _may_be(call, "broadcast_buffers", False):
            return Type.DDP_WITHOUT_BUFFERS
    return kind


def method(kind: Type | None, name: str, call: ast.Call) -> Api | None:
    """Returns the entry for a method call on an object of this type, or None if it has none.

    `kind` is None for an object of unknown type.
    """
    if kind is None:
        return _OF_ANY_OBJECT.get(name)
    if name in ("log", "log_dict"):
        has_group = argument(call, None, "sync_dist_group") is not None
        if not _is_on(call, "sync_dist") or _may_be(call, "rank_zero_only", True) or has_group:
            return None
    return _METHODS.get(kind, {}).get(name)


def function(dotted: str) -> Api | None:
    """Returns the entry for the library function with this dotted name, or None."""
    module, _, name = dotted.rpartition(".")
    found = (
        each for path, each in _FUNCTIONS.items() if name in each and re.fullmatch(path, module)
    )
    return next(found, {}).get(name)


def communicates(api: Api, call: ast.Call, written: Written, is_of_fsdp: bool) -> bool:
    """True if a listed function is a collective with these arguments.

    `is_of_fsdp` says whether its first argument is an FSDP model.
    """
    if api.name in _STATE_DICT:  # a sharded state dict is read and written locally
        options = written(argument(call, None, "options"))
        if api.operation == "broadcast":
            return is_of_fsdp or _is_on(options, "broadcast_from_rank0")
        return is_of_fsdp or _is_on(options, "full_state_dict")
    position = 4 if api.name in ("save_state_dict", "load_state_dict") else None
    return api.name not in _CHECKPOINT or not (
        _may_be(call, "no_dist", True, position) or _may_be(call, "use_collectives", False)
    )
