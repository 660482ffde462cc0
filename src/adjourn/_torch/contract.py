"""Lists what adjourn relies on in other libraries beyond their public interfaces, and checks it.

Each `Feature` below has the private names, wrapped functions and matched texts that it needs, and
says what is lost without them. A feature checks its entries when it starts, in whichever process
runs it, since many are first used at a fault. A diagnosis calls `check`, which warns once and lets
the job go on. What could resume a job wrongly calls `require` or `obstacle`, and does not start.

A false alarm would harm a healthy job, so a check passes whatever it cannot judge. It imports
nothing and reads no file. `tests/project/test_contract.py` is stricter: it checks every entry
against the installed versions, and that this table and the source name the same things.
"""

import contextlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from adjourn._model import render
from adjourn._model.cause import AdjournError
from adjourn._os import console, debug, internals
from adjourn._torch import patch

# The versions that adjourn has run with, for messages.
KNOWN_VERSIONS = {
    "torch": "2.9 to 2.16",
    "transformers": "4.57 to 5.27",
    "lightning": "2.5 and 2.6",
    "accelerate": "1.16",
    "deepspeed": "0.20",
    "torchdata": "0.11",
    "safetensors": "",
    "wandb": "0.32",
}

# The kinds of entry. An owner is written `module:attribute.attribute`. If that module has not been
# imported, the job does not use it, and the entry is not checked.
HAS = "has"  # the owner has these attributes
FIELDS = "fields"  # the owner is a class, whose methods use these attributes of its instances
LOCALS = "locals"  # the owner is a function with these arguments or variables
TAKES = "takes"  # the owner is a method that takes these arguments first, in this order
LIVE = "live"  # the owner is a path from the object that the feature passes, and has these
# Only the test checks these two, since they need the package's files.
FILES = "files"  # the owner is a package with these paths, which we match in stack frames
TEXT = "text"  # the owner is a pattern of file names in torch, and `names` is one text in there


class Borrowed(NamedTuple):
    """Some names of one owner. Without `since` and `until`, all supported versions have them."""

    kind: str
    owner: str
    names: str  # with spaces between them
    since: str = ""  # the oldest version in which they were seen
    until: str = ""  # the newest
    needs_cuda: bool = False  # only torch's builds for CUDA have them


class Feature(NamedTuple):
    """A part of adjourn, with all that it borrows from one library."""

    library: str
    what: str  # completes "this torch's ... cannot be used"
    loss: str  # completes "so ..."
    entries: tuple[Borrowed, ...] = ()


def _feature(library: str, what: str, loss: str, *entries: Borrowed) -> Feature:
    return Feature(library, what, loss, entries)


_C10D = "torch.distributed.distributed_c10d:"
_NATIVE = "torch:_C._distributed_c10d"
_DDP = "torch:nn.parallel.DistributedDataParallel"
_LOADERS = "torch.utils.data:dataloader"
_ELASTIC = "torch.distributed.elastic.rendezvous:"
_CPU_LIBRARY, _CUDA_LIBRARY = "lib/libtorch_cpu.*", "lib/libtorch_cuda.*"
_C10D_FILE = "distributed/distributed_c10d.py"

# The guard, in every rank. These are checked when a process group opens.

REGISTRY = _feature(
    "torch",
    "registry of groups",
    "subgroups are left to it",
    Borrowed(HAS, _C10D + "_world", "pg_names pg_group_ranks group_count"),
)
BACKENDS = _feature(
    "torch",
    "access to a group's backends",
    "ranks that wait for a failed peer may not be woken",
    Borrowed(HAS, _C10D, "init_process_group destroy_process_group _get_default_store"),
    Borrowed(HAS, _NATIVE + ".ProcessGroup", "_device_types _get_backend shutdown abort"),
    Borrowed(HAS, _NATIVE + ".Backend.Options", "_timeout"),
    # The thread `gloo_tcp_loop`, whose name the compiler has stored in two halves.
    Borrowed(TEXT, _CPU_LIBRARY, "gloo_tcp", since="2.13"),
)
GLOO_DEVICES = _feature(
    "torch",
    "list of gloo's devices",
    "ranks that use several network interfaces may not be woken",
    Borrowed(HAS, _C10D + "ProcessGroupGloo._Options", "_devices"),
)
NEW_GROUPS = _feature(
    "torch",
    "_new_process_group_helper",
    "ranks that wait in new_group are neither named nor woken",
    Borrowed(
        LOCALS,
        _C10D + "_new_process_group_helper",
        "group_name group_size global_ranks_in_group backend store timeout",
    ),
    Borrowed(HAS, _NATIVE + ".ProcessGroup", "split_group"),
)
ABORT = _feature(
    "torch",
    "_abort_process_group",
    "aborted groups are destroyed as well",
    Borrowed(HAS, _C10D, "_abort_process_group"),
    Borrowed(HAS, _C10D, "_release_nvshmem_team_pool_after_abort", since="2.16"),
)
RECORDER = _feature(
    "torch",
    "flight recorder",
    "deadlocks go undiagnosed",
    Borrowed(HAS, _NATIVE, "_dump_fr_trace"),
    Borrowed(HAS, _NATIVE + ".Backend", "_get_sequence_number_for_group"),
    Borrowed(HAS, "torch:", "__getattr__"),
    Borrowed(HAS, "torch:cuda.CUDAGraph", "capture_begin"),
    Borrowed(FILES, "torch", "_inductor"),
)
NCCL_RECORDER = _feature(  # `warn_of_backend` tells of a miss, when a group on a GPU is made
    "torch",
    "flight recorder for NCCL",
    "deadlocks on the device go undiagnosed",
    Borrowed(HAS, _NATIVE, "_dump_nccl_trace", needs_cuda=True),
)
WAITS = _feature(
    "torch",
    "stack frames",
    "a rank that waits for others may not be seen to",
    Borrowed(HAS, _C10D, "monitored_barrier _store_based_barrier"),
    Borrowed(HAS, "torch:distributed.utils", "_verify_param_shape_across_processes"),
    Borrowed(HAS, "torch:distributed.utils", "_sync_params_and_buffers"),
    Borrowed(FILES, "torch", "distributed/distributed_c10d.py autograd nn/parallel futures"),
    Borrowed(FILES, "torch", "_ops.py distributed/_functional_collectives.py"),
    Borrowed(FILES, "torch", "distributed/utils.py distributed/algorithms distributed/fsdp"),
    Borrowed(FILES, "torch", "distributed/tensor distributed/checkpoint serialization.py"),
)
TRANSFERS = _feature(
    "torch",
    "frame of send or recv",
    "a timeout names no absent rank",
    Borrowed(LOCALS, _C10D + "send", "tensor dst group tag group_dst"),
    Borrowed(LOCALS, _C10D + "recv", "tensor src group tag group_src"),
)
LOADER_WORKERS = _feature(
    "torch",
    "DataLoader state",
    "a worker's stack is not shown",
    Borrowed(HAS, _LOADERS + "._MultiProcessingDataLoaderIter", "_get_data"),
    Borrowed(FIELDS, _LOADERS + "._MultiProcessingDataLoaderIter", "_task_info _rcvd_idx _workers"),
    Borrowed(HAS, "torch.utils.data:_utils.worker", "_worker_loop"),
    Borrowed(FILES, "torch", "utils/data/dataloader.py"),
)
DDP_FAULTS = _feature(
    "torch",
    "DDP state",
    "faults of DDP models get a general message or none",
    Borrowed(HAS, _DDP, "_ddp_init_helper _check_reducer_finalized"),
    Borrowed(FIELDS, _DDP, "_has_rebuilt_buckets _comm_hooks parameters_to_ignore"),
    Borrowed(HAS, "torch:Tensor", "_version"),
    Borrowed(TEXT, _CPU_LIBRARY, "did not receive grad for rank "),
)
ERRORS = _feature(  # `errors.py` matches these, and a changed text shows only at a failure
    "torch",
    "error texts",
    "a rank that only lost its peer may be blamed",
    Borrowed(TEXT, _CPU_LIBRARY, "Connection closed by peer"),
    Borrowed(TEXT, _CPU_LIBRARY, "Read error"),
    Borrowed(TEXT, _CPU_LIBRARY, "Socket closed"),
    Borrowed(TEXT, _CPU_LIBRARY, "Socket unexpectedly closed"),
    Borrowed(TEXT, _CPU_LIBRARY, "writev "),
    Borrowed(TEXT, _CPU_LIBRARY, "Application timeout caused pair closure"),
    Borrowed(TEXT, _CPU_LIBRARY, "Timed out waiting"),
    Borrowed(TEXT, _CPU_LIBRARY, "Operation timed out"),
    Borrowed(TEXT, _CPU_LIBRARY, "wait timeout after"),
    Borrowed(TEXT, _CPU_LIBRARY, "Could not resolve the process group"),
    Borrowed(TEXT, _CUDA_LIBRARY, "NCCL communicator was aborted", needs_cuda=True),
    Borrowed(TEXT, _CUDA_LIBRARY, "ncclRemoteError", needs_cuda=True),
    Borrowed(TEXT, _CUDA_LIBRARY, "NCCL operation failed", since="2.14", needs_cuda=True),
    Borrowed(TEXT, _C10D_FILE, "Default process group has not been initialized"),
    Borrowed(TEXT, _C10D_FILE, "Process group cannot be None", since="2.13"),
    Borrowed(TEXT, _C10D_FILE, "Invalid process group specified"),
    Borrowed(TEXT, _C10D_FILE, "is not registered, please create group"),
    Borrowed(TEXT, _C10D_FILE, "is not initialized in the world group map"),
)
HOST_READS = _feature(  # checked when the first group on a device is made
    "torch",
    "way from a device to the host",
    "data that an abort has spoiled may be read or saved",
    Borrowed(HAS, "torch:Tensor", "cpu item tolist numpy to type copy_"),
    Borrowed(HAS, "torch:Tensor", "__bool__ __int__ __float__ __index__"),
    Borrowed(HAS, "torch:UntypedStorage", "copy_ _write_file _set_from_file"),
    Borrowed(HAS, "torch:", "save accelerator.synchronize"),
    Borrowed(HAS, "torch:_C", "_cuda_hasPrimaryContext", needs_cuda=True),
)

# `attempts()`, which checks these before the first attempt.

MESH_CACHES = _feature(
    "torch",
    "caches of DTensor",
    "a retry may use the groups of the attempt before it",
    Borrowed(HAS, "torch.distributed.tensor:", "_redistribute _collective_utils _sharding_prop"),
    Borrowed(
        HAS,
        "torch.distributed.tensor:_api.DTensor._op_dispatcher.sharding_propagator",
        "propagate_op_sharding.cache.cache_clear",
    ),
    Borrowed(HAS, "torch.distributed.tensor:_redistribute", "_planner_cache", since="2.13"),
    Borrowed(HAS, "torch:_C", "_clear_DTensor_sharding_propagator_cache", since="2.13"),
    Borrowed(
        FILES, "torch", "distributed/nn/functional.py distributed/fsdp/sharded_grad_scaler.py"
    ),
    Borrowed(FILES, "torch", "distributed/optim/zero_redundancy_optimizer.py"),
)
ACCELERATE_STATE = _feature(
    "accelerate",
    "singletons",
    "a retry may use the groups of the attempt before it",
    Borrowed(HAS, "accelerate.state:PartialState", "_reset_state"),
    Borrowed(HAS, "accelerate.state:AcceleratorState", "_reset_state"),
    Borrowed(HAS, "accelerate.state:GradientState", "_reset_state"),
)

# The launcher, and the processes that it starts.

SPARES = _feature(  # checked when a launcher connects to the rendezvous
    "torch",
    "rendezvous state",
    "no spare node can take another's place, and a restart without a lost node is slower",
    Borrowed(LIVE, "", "_store _state_holder._backend _state_holder._settings"),
    Borrowed(LIVE, "", "_state_holder.sync _state_holder.mark_dirty _op_executor.run"),
    Borrowed(HAS, _ELASTIC + "dynamic_rendezvous", "_RendezvousExitOp _Action.FINISH"),
    Borrowed(
        LOCALS, _ELASTIC + "dynamic_rendezvous._BackendRendezvousStateHolder", "cache_duration"
    ),
    Borrowed(
        FIELDS,
        "torch.distributed.elastic.rendezvous.c10d_rendezvous_backend:C10dRendezvousBackend",
        "_store",
    ),
)
RENDEZVOUS_FORMAT = _feature(  # checked at the same time
    "torch",
    "format of the rendezvous state",
    "there are no spares, and whoever can write to the rendezvous' store can run code on this node",
    Borrowed(HAS, _ELASTIC + "dynamic_rendezvous", "pickle _RendezvousState _NodeDesc"),
    Borrowed(LIVE, "", "_this_node.addr _this_node.pid _this_node.local_id"),
    Borrowed(LIVE, "settings", "keep_alive_interval keep_alive_max_attempt timeout.last_call"),
    Borrowed(LIVE, "_state_holder.state", "participants last_heartbeats complete closed"),
    Borrowed(LIVE, "_state_holder.state", "wait_list redundancy_list round deadline"),
)
RENDEZVOUS = _feature(  # checked at the same time
    "torch",
    "rendezvous",
    "its host may go unrecognised, and its end be taken for a failure",
    Borrowed(HAS, _ELASTIC + "utils", "_matches_machine_hostname"),
    Borrowed(HAS, _ELASTIC + "api", "RendezvousTimeoutError RendezvousClosedError"),
    Borrowed(HAS, _ELASTIC + "api", "RendezvousGracefulExitError"),
    Borrowed(TEXT, "distributed/elastic/rendezvous/*.py", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"),
)
NUMA = _feature(  # `elastic.numa_cpus` raises UsageError before any rank starts
    "torch",
    "NUMA binding",
    "--numa-binding is refused",
    Borrowed(LOCALS, "torch.numa.binding:_get_logical_cpus_to_bind_to", "numa_options"),
)
STANDBYS = _feature(  # the running ranks check this, since a standby's output is held back
    "torch",
    "first call on a GPU",
    "a standby may use a GPU before its turn",
    Borrowed(HAS, "torch:cuda", "_lazy_init init current_device get_device_properties"),
    Borrowed(HAS, "torch:_C", "_cuda_getDevice", needs_cuda=True),
)
PRELOAD = _feature(  # only the test checks these, which save time or serve one version
    "torch",
    "imports",
    "ranks start more slowly",
    Borrowed(FILES, "torch", "_dynamo library.py"),
    Borrowed(FILES, "torch", "profiler/_cupti_monitor.py", since="2.13", until="2.13"),
    Borrowed(
        HAS,
        "torch.distributed.nn.jit.instantiator:",
        "_TEMP_DIR INSTANTIATED_TEMPLATE_DIR_PATH",
        until="2.9",
    ),
)
WORKER_DEATHS = _feature(  # the launcher matches these in a failed rank's traceback
    "torch",
    "errors of DataLoader workers",
    "a worker's death is not traced to a lack of memory",
    Borrowed(TEXT, "utils/data/dataloader.py", "DataLoader worker"),
    Borrowed(TEXT, "lib/libtorch_python.*", "is killed"),
    Borrowed(TEXT, "storage.py", "_share_f"),
    Borrowed(TEXT, "storage.py", "_new_shared"),
)
LAUNCH_HOOKS = _feature(  # `patch.wrap` raises without the first, when a tool imports it
    "torch",
    "torchrun",
    "as-torchrun fails, and a group that has no guard goes unnoticed",
    Borrowed(HAS, "torch.distributed.run:", "run get_args_parser"),
    Borrowed(TEXT, _C10D_FILE, "default_pg"),
)
# The keys that torch writes to the store for a default group: each rank on gloo, rank 0 on NCCL.
GLOO_INIT_KEY, NCCL_INIT_KEY = "default_pg/0//cpu//0/{rank}", "default_pg/0//cuda//0"

DRILL = _feature(  # checked as the probe is installed in a rank
    "torch",
    "hooks",
    "the drill may fail",
    Borrowed(HAS, "torch:", "_disable_dynamo nn.Module.__call__"),
    Borrowed(FIELDS, "torch:amp.GradScaler", "_growth_tracker"),
)

# `keep()`, which refuses to start without these.

KEEP = _feature(
    "torch",
    "modules and loaders",
    "keep() is refused",
    Borrowed(FIELDS, "torch:nn.Module", "_modules _parameters _buffers"),
    Borrowed(FIELDS, "torch:nn.Module", "_non_persistent_buffers_set"),
    Borrowed(HAS, "torch:", "Tensor._version _utils._flatten_dense_tensors"),
    Borrowed(HAS, "torch:autograd.Variable", "_execution_engine.queue_callback"),
    Borrowed(TEXT, "serialization.py", "_use_new_zipfile_serialization"),
    Borrowed(HAS, _LOADERS + ".DataLoader", "__iter__ _index_sampler"),
    Borrowed(FIELDS, _LOADERS + ".DataLoader", "_iterator"),
    Borrowed(HAS, _LOADERS + "._BaseDataLoaderIter", "__next__"),
    Borrowed(FIELDS, _LOADERS + "._BaseDataLoaderIter", "_index_sampler _num_yielded _dataset"),
    Borrowed(FIELDS, _LOADERS + "._MultiProcessingDataLoaderIter", "_send_idx"),
    # By these, `undo.py` sees a checkpoint being written, and tells a cache from it.
    Borrowed(HAS, "torch:serialization", "_open_zipfile_writer_file.__init__"),
    Borrowed(HAS, "torch:", "nn.Module._call_impl autograd.graph._engine_run_backward"),
    Borrowed(HAS, _LOADERS + "._BaseDataLoaderIter", "_next_data"),
    Borrowed(FILES, "torch", "_dynamo/convert_frame.py"),
    # The names of wrapped modules, which are left out of the names of parameters.
    Borrowed(TEXT, "_dynamo/eval_frame.py", "_orig_mod"),
    Borrowed(TEXT, "distributed/algorithms/_checkpoint/*.py", "_checkpoint_wrapped_module"),
    Borrowed(TEXT, "nn/modules/module.py", "_extra_state"),
    Borrowed(TEXT, "_dynamo/variables/builder.py", "__tensor_flatten__"),
    Borrowed(TEXT, "utils/_python_dispatch.py", "__tensor_unflatten__"),
)
KEEP_DDP = _feature(
    "torch",
    "DDP",
    "keep() is refused for a DDP model",
    Borrowed(HAS, _DDP, "_get_ddp_logging_data"),
    Borrowed(FIELDS, _DDP, "reducer parameters_to_ignore _has_rebuilt_buckets"),
    Borrowed(FIELDS, _DDP, "require_forward_param_sync require_backward_grad_sync"),
)
KEEP_SCALER = _feature(
    "torch",
    "GradScaler",
    "keep() is refused for it",
    Borrowed(FIELDS, "torch:amp.GradScaler", "_scale _growth_tracker"),
)
KEEP_DTENSOR = _feature(
    "torch",
    "DTensor",
    "keep() is refused for FSDP2 and tensor parallelism",
    Borrowed(HAS, "torch.distributed.tensor:DTensor", "_local_tensor __create_chunk_list__"),
    Borrowed(HAS, "torch.distributed.fsdp:FSDPModule", "set_reshard_after_backward reshard"),
)
KEEP_FSDP1 = _feature(
    "torch",
    "FSDP1",
    "keep() is refused for FSDP1",
    Borrowed(HAS, "torch.distributed.fsdp:_runtime_utils", "_reshard"),
    Borrowed(TEXT, "distributed/fsdp/_init_utils.py", "_inter_node_pg"),
    Borrowed(HAS, "torch.distributed.fsdp:_flat_param.FlatParamHandle", "uses_sharded_strategy"),
    Borrowed(
        FIELDS,
        "torch.distributed.fsdp:FullyShardedDataParallel",
        "_fsdp_wrapped_module _handle _is_root",
    ),
    Borrowed(FIELDS, "torch.distributed.fsdp:_common_utils._FSDPState", "sharding_strategy"),
)
_STATEFUL = "torchdata.stateful_dataloader:stateful_dataloader."
KEEP_TORCHDATA = _feature(
    "torchdata",
    "StatefulDataLoader",
    "keep() is refused for that loader",
    Borrowed(HAS, _STATEFUL + "StatefulDataLoader", "_get_iterator"),
    Borrowed(FIELDS, _STATEFUL + "StatefulDataLoader", "_iterator next_iter_state"),
    Borrowed(FIELDS, _STATEFUL + "_StatefulBaseDataLoaderIter", "_finished", since="0.11"),
    Borrowed(
        FIELDS,
        _STATEFUL + "_StatefulMultiProcessingDataLoaderIter",
        "_snapshot _snapshot_step _steps_since_snapshot _num_yielded",
        since="0.11",
    ),
    Borrowed(
        FIELDS,
        "torchdata.stateful_dataloader:sampler.StatefulDistributedSampler",
        "yielded next_yielded",
        since="0.11",
        until="0.11",
    ),
)
KEEP_ACCELERATE = _feature(
    "accelerate",
    "loaders",
    "keep() is refused for a prepared loader",
    Borrowed(
        FIELDS,
        "accelerate.data_loader:DataLoaderShard",
        "base_dataloader synchronized_generator iteration",
        since="1.0",
    ),
    Borrowed(FIELDS, "accelerate.data_loader:DataLoaderDispatcher", "slice_fn", since="1.0"),
    Borrowed(FIELDS, "accelerate.scheduler:AcceleratedScheduler", "scheduler"),
    Borrowed(FILES, "accelerate", "utils/deepspeed.py"),
)
KEEP_DEEPSPEED = _feature(
    "deepspeed",
    "engine",
    "keep() is refused for DeepSpeed",
    Borrowed(
        FIELDS,
        "deepspeed.runtime.engine:DeepSpeedEngine",
        "global_steps global_samples micro_steps skipped_steps _global_grad_norm",
    ),
)
KEEP_ZERO = _feature(
    "deepspeed",
    "ZeRO optimizer",
    "keep() is refused for ZeRO's stages 1 and 2",
    Borrowed(
        HAS, "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer", "update_lp_params"
    ),
)
KEEP_BF16 = _feature(
    "deepspeed",
    "BF16 optimizer",
    "keep() is refused for that optimizer",
    Borrowed(HAS, "deepspeed.runtime.bf16_optimizer:BF16_Optimizer", "update_lp_params"),
)
KEEP_ZERO_3 = _feature(
    "deepspeed",
    "ZeRO optimizer",
    "keep() is refused for ZeRO's stage 3",
    Borrowed(
        FIELDS,
        "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3",
        "fp32_partitioned_groups_flat persistent_parameters ds_tensor invalidate_secondary_tensor "
        "_partition_all_parameters _reassign_or_swap_out_partitioned_parameters",
    ),
)
# `keep()` needs these only if it finds an object of that class.
KEEP_BY_CLASS = {
    "DistributedDataParallel": KEEP_DDP,
    "DTensor": KEEP_DTENSOR,
    "GradScaler": KEEP_SCALER,
    "FullyShardedDataParallel": KEEP_FSDP1,
    "StatefulDataLoader": KEEP_TORCHDATA,
    "DataLoaderShard": KEEP_ACCELERATE,
    "DeepSpeedEngine": KEEP_DEEPSPEED,
    "DeepSpeedZeroOptimizer": KEEP_ZERO,
    "BF16_Optimizer": KEEP_BF16,
    "DeepSpeedZeroOptimizer_Stage3": KEEP_ZERO_3,
}

# `keep()` goes on without these, with a warning at its start.

DDP_BUCKETS = _feature(  # the line of each restart then says "not exact" too
    "torch",
    "DDP reducer",
    "a resumed run is not exact",
    Borrowed(HAS, _DDP, "_build_params_for_reducer"),
    Borrowed(HAS, _NATIVE + ".Reducer", "_autograd_hook _rebuild_buckets"),
    Borrowed(HAS, _NATIVE + ".Reducer", "prepare_for_forward prepare_for_backward"),
)
STOCK_CHECKPOINT = _feature(
    "torch",
    "checkpoint metadata",
    "torch.distributed.checkpoint cannot read keep()'s folder",
    Borrowed(HAS, "torch.distributed.checkpoint:filesystem", "_StorageInfo"),
)
SAFETENSORS = _feature(
    "safetensors",
    "writer",
    "a checkpoint that a restart writes again on its way back is not put back",
    Borrowed(HAS, "safetensors.torch:", "serialize_file save_file"),
)
WANDB = _feature(
    "wandb",
    "runs",
    "a restart may begin a new run, or lose its last rows",
    Borrowed(HAS, "wandb:", "init"),
    Borrowed(HAS, "wandb.sdk.wandb_run:Run", "log"),
    Borrowed(HAS, "wandb.proto.wandb_internal_pb2:", "Record"),
)

# The adapters, which decline a trainer without these.

_TRAINER = "transformers.trainer:Trainer"
TRANSFORMERS = _feature(
    "transformers",
    "Trainer",
    "its state is not kept",
    Borrowed(HAS, _TRAINER, "train training_step floating_point_ops _evaluate _save_checkpoint"),
    Borrowed(TAKES, _TRAINER + ".set_initial_training_values", "args dataloader"),
    Borrowed(TAKES, _TRAINER + ".get_batch_samples", "epoch_iterator"),
    Borrowed(
        TAKES,
        _TRAINER + "._maybe_log_save_evaluate",
        "tr_loss grad_norm model trial epoch ignore_keys_for_eval",
    ),
    Borrowed(LIVE, "callback_handler", "on_train_begin on_epoch_begin on_epoch_end"),
    Borrowed(LIVE, "accelerator", "backward"),
    # Only a resume would miss these.
    Borrowed(HAS, _TRAINER, "_load_from_checkpoint"),
    Borrowed(HAS, "transformers.trainer_callback:TrainerState", "load_from_json"),
    Borrowed(FIELDS, _TRAINER, "_total_loss_scalar _globalstep_last_logged current_flos"),
    Borrowed(FIELDS, _TRAINER, "_tr_loss", since="5.6"),
    Borrowed(FIELDS, _TRAINER, "_initial_global_step", since="5.27"),
)
TRANSFORMERS_DEEPSPEED = _feature(
    "transformers",
    "loading for DeepSpeed",
    "the state of a Trainer that uses DeepSpeed is not kept",
    Borrowed(HAS, _TRAINER, "_load_optimizer_and_scheduler"),
    Borrowed(HAS, "transformers.trainer:", "deepspeed_load_checkpoint"),
)
_RESULTS = "lightning.pytorch:trainer.connectors.logger_connector.result."
LIGHTNING = _feature(
    "lightning",
    "Trainer",
    "its state is not kept",
    Borrowed(LIVE, "", "fit strategy.on_train_start"),
    Borrowed(LIVE, "fit_loop", "_load_combined_loader_states _combined_loader _data_fetcher"),
    Borrowed(LIVE, "fit_loop", "_last_train_dl_reload_epoch on_run_end epoch_progress"),
    Borrowed(LIVE, "fit_loop.epoch_loop", "advance _batches_that_stepped _results"),
    Borrowed(LIVE, "fit_loop.epoch_loop", "batch_progress scheduler_progress"),
    Borrowed(LIVE, "fit_loop.epoch_loop", "automatic_optimization.optim_progress"),
    Borrowed(LIVE, "fit_loop.epoch_loop", "manual_optimization.optim_step_progress"),
    Borrowed(LIVE, "fit_loop.epoch_loop", "val_loop.batch_progress"),
    Borrowed(LIVE, "_logger_connector", "_callback_metrics"),
    # Without these, parts of the state would be passed over in silence.
    Borrowed(FIELDS, "lightning.pytorch:callbacks.ModelCheckpoint", "_last_global_step_saved"),
    Borrowed(FIELDS, "lightning.pytorch:LightningModule", "_hparams _hparams_initial"),
    Borrowed(FIELDS, _RESULTS + "_ResultMetric", "cumulated_batch_size _forward_cache has_reset"),
    Borrowed(
        FIELDS,
        "lightning.pytorch:strategies.launchers.multiprocessing._MultiProcessingLauncher",
        "_start_method",
    ),
    Borrowed(
        FIELDS,
        "lightning.fabric:utilities.distributed._DatasetSamplerWrapper",
        "_sampler _sampler_list",
    ),
    Borrowed(FIELDS, "lightning.pytorch:core.optimizer.LightningOptimizer", "_optimizer"),
    # Only a resume would miss these.
    Borrowed(LIVE, "fit_loop", "on_iteration_done epoch_loop.val_loop.on_iteration_done"),
    Borrowed(LIVE, "_logger_connector", "on_batch_start on_batch_end update_train_step_metrics"),
    Borrowed(
        FIELDS,
        "lightning.pytorch:loops.fetchers._PrefetchDataFetcher",
        "iterator fetched done length batches",
    ),
)

# The adapters go on without these, with a warning as the training starts.

TRANSFORMERS_LOGS = _feature(
    "transformers",
    "TensorBoard callback",
    "a restart begins a new folder of logs",
    Borrowed(HAS, "transformers.trainer_callback:TrainerCallback", "on_log"),
    Borrowed(
        FIELDS,
        "transformers.integrations.integration_utils:TensorBoardCallback",
        "tb_writer _SummaryWriter",
    ),
)
LIGHTNING_SIGTERM = _feature(
    "lightning",
    "handler for SIGTERM",
    "a drain or a pre-emption may end in a deadlock",
    Borrowed(LIVE, "_signal_connector", "_sigterm_notifier_fn received_sigterm"),
)
LIGHTNING_LOGS = _feature(
    "lightning",
    "loggers",
    "a restart may begin a new folder of logs, or repeat rows and checkpoints",
    Borrowed(HAS, "lightning.pytorch:loggers.CSVLogger", "_get_next_version log_metrics"),
    Borrowed(HAS, "lightning.pytorch:loggers.TensorBoardLogger", "_get_next_version"),
    Borrowed(HAS, "lightning.fabric:loggers.csv_logs._ExperimentWriter", "_check_log_dir_exists"),
    Borrowed(FIELDS, "lightning.fabric:loggers.csv_logs._ExperimentWriter", "_fs metrics_keys"),
    Borrowed(HAS, "lightning.pytorch:callbacks.ModelCheckpoint", "file_exists"),
    Borrowed(HAS, "lightning.pytorch.cli:SaveConfigCallback", "setup"),
)


def for_pytorch_lightning(feature: Feature) -> Feature:
    """Returns the same feature for the package that has Lightning's older name."""

    def renamed(entry: Borrowed) -> Borrowed:
        owner = entry.owner.replace("lightning.pytorch", "pytorch_lightning")
        return entry._replace(owner=owner.replace("lightning.fabric", "lightning_fabric"))

    return feature._replace(library="pytorch_lightning", entries=(*map(renamed, feature.entries),))


# Finding what is missing.

_ABSENT: Any = object()


def missing(feature: Feature, live: object = None, is_strict: bool = False) -> list[str]:
    """Returns the feature's names that this process lacks. `live` is for the LIVE entries.

    `is_strict` is for the test, in which nothing has been patched, and a doubt is a miss.
    """
    found = []
    for entry in feature.entries:
        module, _, path = entry.owner.rpartition(":")
        root = live if entry.kind == LIVE else sys.modules.get(module)
        if root is None or entry.kind in (FILES, TEXT) or not applies(entry, feature.library):
            continue
        if entry.kind != LIVE and internals.is_being_imported(root):
            continue
        owner, shown = _follow(root, path), ".".join(filter(None, [module, path]))
        if owner is _ABSENT:
            found.append(shown)
            continue
        names = entry.names.split()
        if entry.kind == FIELDS:
            lacking = _unused_by_class(owner, names, is_strict)
        elif entry.kind == LOCALS:
            lacking = _unused_by_function(owner, names, is_strict)
        elif entry.kind == TAKES:
            lacking = [] if _takes(owner, names) else [f"({', '.join(names)})"]
        else:
            lacking = [name for name in names if _follow(owner, name) is _ABSENT]
        found += [f"{shown}.{name}".lstrip(".").replace(".(", "(") for name in lacking]
    return list(dict.fromkeys(found))


def applies(entry: Borrowed, library: str) -> bool:
    """Whether the imported version and build of the library should have these names."""
    if entry.needs_cuda and not sys.modules["torch"].version.cuda:
        return False
    if not (entry.since or entry.until):
        return True
    # A nightly or a vendor's snapshot may be older than the release whose number it bears.
    release = re.fullmatch(r"(\d+\.\d+)(\.\d+)?(\.post\d+)?(\+.*)?", version_of(library))
    if release is None:
        return False
    since, own, until = entry.since or "0", release[1], entry.until or release[1]
    return _numbers(since) <= _numbers(own) <= _numbers(until)


def version_of(library: str) -> str:
    return str(getattr(sys.modules.get(library), "__version__", ""))


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _follow(thing: Any, path: str) -> Any:
    for name in filter(None, path.split(".")):
        if (thing := getattr(thing, name, _ABSENT)) is _ABSENT:
            break
    return thing


def _package(function: FunctionType) -> str:
    """Returns the package that defined the code, which `functools.wraps` cannot disguise."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _unused_by_class(kind: type, names: list[str], is_strict: bool) -> list[str]:
    """Returns the names that no method of the class mentions, since no instance may exist yet.

    If a tool has put a method of its own on the class, that may hide the one that has the name.
    """
    left = set(names)
    for base in kind.__mro__[:-1]:
        for key, member in list(vars(base).items()):
            left.discard(key)
            if type(member) is str:  # such as the constant for a key of its `state_dict`
                left.discard(member)
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, FunctionType):
                if isinstance(function := inspect.unwrap(function), FunctionType):
                    left = _unmentioned(function.__code__, left)
                    if not is_strict and _package(function) != base.__module__.partition(".")[0]:
                        return []
            if not left:
                return []
    return [name for name in names if name in left]


def _unmentioned(code: CodeType, names: set[str]) -> set[str]:
    names = names.difference(code.co_names)
    for inner in code.co_consts:
        if type(inner) is CodeType:
            names = _unmentioned(inner, names)
    return names


def _unused_by_function(function: Any, names: list[str], is_strict: bool) -> list[str]:
    """Returns the names that are no variables of the function, or of a class's `__init__`."""
    function = inspect.unwrap(
        vars(function)["__init__"] if isinstance(function, type) else function
    )
    code = getattr(function, "__code__", None)
    # A wrapper that a tool has put in its place hides the names behind `*args`.
    if not isinstance(code, CodeType) or code.co_flags & inspect.CO_VARARGS:
        return names if is_strict else []
    if not is_strict and _package(function) not in KNOWN_VERSIONS:
        return []
    return [name for name in names if name not in code.co_varnames + code.co_cellvars]


def _takes(method: Any, names: list[str]) -> bool:
    arguments = [*inspect.signature(method).parameters]
    # A tool that has put its own wrapper on the class may hide the arguments.
    return arguments[1 : len(names) + 1] == names or arguments[-2:] == ["args", "kwargs"]


# What a feature does about it.

_warned: set[str] = set()


class MissingName(AdjournError):
    """Refuses `keep()` on a version that lacks something. `reason` completes "since ..."."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"keep() cannot keep this state, since {reason}.")
        self.reason = reason


def check(*features: Feature, live: object = None) -> bool:
    """Warns once of each feature that lacks a name, and returns whether all are whole."""
    is_whole = True
    for feature in features:
        if names := missing(feature, live):
            warn(feature, names)
            is_whole = False
    return is_whole


def obstacle(*features: Feature, live: object = None) -> str:
    """Returns why the first feature that lacks a name cannot start, or else an empty text."""
    for feature in features:
        if names := missing(feature, live):
            lacking = render.first_few(names, _NAMES_SHOWN)
            return f"{unknown_version(feature.library)}, which lacks {lacking}; {_NEXT_STEP}"
    return ""


def require(*features: Feature) -> None:
    """Raises MissingName if one of the features of `keep()` lacks a name."""
    if reason := obstacle(*features):
        raise MissingName(reason)


_NAMES_SHOWN = 3
_NEXT_STEP = "upgrade adjourn, or install a version that it knows"


def unknown_version(library: str) -> str:
    """Returns the words that name the library's imported version, and those that we know."""
    known = KNOWN_VERSIONS[library.removeprefix("pytorch_")]
    text = f"adjourn does not know {library} {version_of(library)}".strip()
    return f"{text} (it knows {known})" if known else text


def warn(feature: Feature, names: list[str] | None = None) -> None:
    """Says that the job goes on without the feature, and which names are missing, if known."""
    text = f"this {feature.library}'s {feature.what} cannot be used, so {feature.loss}"
    lacking = render.first_few(names or [], _NAMES_SHOWN)
    _say_once(text, f". It lacks {lacking}; {_NEXT_STEP}." if names else "")


def warn_of_backend(name: str) -> None:
    """Says that a backend on a device has no flight recorder."""
    _say_once(
        f"no flight recorder follows {name} as it is set up here, so deadlocks and "
        "long waits on the device go undiagnosed. Failures are still named."
    )


def _say_once(text: str, details: str = "") -> None:
    """Prints a warning once in this process, unless it is a rank other than its node's first."""
    if text not in _warned and os.environ.get("LOCAL_RANK", "0") == "0":
        _warned.add(text)
        console.say(f"warning: {text}{details}")


@contextlib.contextmanager
def tolerated(feature: Feature) -> Iterator[None]:
    """Ends the block with a warning if it raises as a changed private interface would.

    This is for what `check` cannot see, such as the layout of the flight recorder's entries.
    """
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        debug.log("%s's %s cannot be used", feature.library, feature.what, exc_info=True)
        warn(feature)


def wrapped(
    feature: Feature, owner: Any, name: str, around: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """As `patch.wrapped`, for a feature that the job can do without: a missing target warns."""
    if not hasattr(owner, name):
        warn(feature, [name])
    return patch.wrapped(owner, name, around, is_optional=True)
