"""`--numa-binding`, which torch implements by putting `numactl` before a rank's command."""

import importlib

from adjourn._model.cause import UsageError


def bound(command: list[str], local_rank: int, mode: str | None) -> list[str]:
    if mode is None:
        return command
    try:
        binding = importlib.import_module("torch.numa.binding")
        options = binding.NumaOptions(affinity_mode=binding.AffinityMode(mode))
        wrap = binding._maybe_wrap_command_args_with_numa_binding
        return list(wrap(tuple(command), gpu_index=local_rank, numa_options=options))
    except Exception as error:
        raise UsageError(
            f"--numa-binding cannot be applied here ({error}). Leave it out."
        ) from None
