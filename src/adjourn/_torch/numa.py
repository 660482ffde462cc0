"""`--numa-binding`: torch chooses the CPUs that are near a rank's GPU."""

import importlib
import inspect

from adjourn._model.cause import UsageError


def cpus(local_rank: int, mode: str) -> list[int]:
    try:
        binding = importlib.import_module("torch.numa.binding")
        choose = binding._get_logical_cpus_to_bind_to
        options = binding.NumaOptions(affinity_mode=binding.AffinityMode(mode))
        index = next(iter(inspect.signature(choose).parameters))  # renamed in torch 2.16
        if not (chosen := sorted(choose(**{index: local_rank}, numa_options=options))):
            raise ValueError(f"no CPU is left for local rank {local_rank}")
        return chosen
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"--numa-binding cannot be applied ({reason}). Leave it out.") from None
