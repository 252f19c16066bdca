"""evenbatch for a loop on Accelerate."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from evenbatch._support.extras import require

require("train", "torch", "accelerate")

from accelerate.utils import send_to_device
from numpy.typing import ArrayLike

from evenbatch._support.types import Budget
from evenbatch.integrations._loader import Planned, check_loader, sampler_for
from evenbatch.sampler import BatchSampler

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: Any, sizes: ArrayLike, budget: Budget = None, **options: Any) -> "_Loader":
    """Use this in place of `accelerator.prepare(loader)`. Every process must call it.

    The loader keeps its dataset, collator and workers, and its batches come from a plan. `accelerator.save_state` and
    `load_state` carry its position. `options` are the sampler's, but the accelerator sets ranks and `accumulate`.
    """
    check_loader(loader)
    place = {**_data_parallel(accelerator), "accumulate": accelerator.gradient_accumulation_steps}
    prepared = _Loader(accelerator, Planned(loader, sampler_for(sizes, budget, options, "accelerator", **place)))
    accelerator.register_for_checkpointing(prepared)
    return prepared


class _Loader:
    """What `prepare` returns. It yields this rank's batches on its device, and then moves to the next epoch."""

    def __init__(self, accelerator: Any, planned: Planned) -> None:
        self._accelerator, self._planned = accelerator, planned
        self.dataset: Any = planned.dataset
        self.sampler: BatchSampler = planned.sampler

    @property
    def epoch(self) -> int:
        return self.sampler.epoch

    @property
    def real(self) -> bool:
        """False if the last batch was a filler, whose loss must be multiplied by zero."""
        return self._planned.samples > 0

    @property
    def batch_sampler(self) -> NoReturn:
        """`skip_first_batches` asks for this."""
        raise RuntimeError("After accelerator.load_state this loader is at its place. Remove skip_first_batches.")

    def __len__(self) -> int:
        return len(self._planned)

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._accelerator
        accelerator.step = 0  # a pass starts with a whole step, even from a state that was saved inside one
        for batch in self._planned:
            yield (
                send_to_device(batch, accelerator.device, accelerator.non_blocking)
                if accelerator.device_placement
                else batch
            )
        self.set_epoch(self.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)
        self._planned.taken = 0

    def state_dict(self) -> dict[str, Any]:
        """The sampler's state, after the whole steps that have been handed out."""
        return self.sampler.state_dict(self._planned.taken)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sampler.load_state_dict(state)
        self._planned.taken = 0


def _data_parallel(accelerator: Any) -> dict[str, int]:
    """Peers under tensor or context parallelism get the same batch."""
    config, mesh = accelerator.parallelism_config, accelerator.torch_device_mesh
    apart = accelerator.distributed_type.value == "MEGATRON_LM" or hasattr(accelerator.state, "ds_device_mesh")
    if apart or (config is not None and (config.sp_enabled or mesh is None) and config.total_size > 1):
        raise ValueError(
            "This kind of model parallelism is not supported. Build evenbatch.BatchSampler with group= set to the "
            "data-parallel group, and do not prepare its loader."
        )
    if mesh is None:
        return {"rank": accelerator.process_index, "ranks": accelerator.num_processes}
    rank, ranks = 0, 1
    for name in ("dp_replicate", "dp_shard"):
        if name in mesh.mesh_dim_names:
            rank, ranks = rank * mesh[name].size() + mesh.get_local_rank(name), ranks * mesh[name].size()
    return {"rank": rank, "ranks": ranks}
