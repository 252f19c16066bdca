"""evenbatch for a loop on Accelerate."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from evenbatch._support.extras import require

require("train", "torch", "accelerate")

from accelerate.utils import send_to_device

from evenbatch._support.types import Budget
from evenbatch.integrations._loader import OneEpoch, Planned, Sizes, check_loader, is_iterable, sampler_for
from evenbatch.integrations._streamed import Streamed, stream_options

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: Any, sizes: Sizes = None, budget: Budget = None, **options: Any) -> Any:
    """Use this in place of `accelerator.prepare(loader)`. Every process must call it.

    The loader keeps its dataset, collator and workers, and its batches come from a plan. `accelerator.save_state` and
    `load_state` carry its position. `options` are the sampler's, but the accelerator sets ranks and `accumulate`.

    A dict of `sizes` makes a mixture, which takes `weights` and `steps`. An iterable dataset becomes a stream, which
    takes `size`, and `sharded=True` if each process has only its own share.
    """
    check_loader(loader)
    place = {**_data_parallel(accelerator), "accumulate": accelerator.gradient_accumulation_steps}
    prepared: _Loader | _StreamLoader
    if is_iterable(loader.dataset):
        streamed = Streamed(loader, loader.dataset, budget, stream_options(sizes, options), "accelerator", **place)
        prepared = _StreamLoader(accelerator, streamed)
    else:
        prepared = _Loader(accelerator, Planned(loader, sampler_for(sizes, budget, options, "accelerator", **place)))
    accelerator.register_for_checkpointing(prepared)
    return prepared


class _Loader:
    """What `prepare` returns. It yields this rank's batches on its device, and then moves to the next epoch."""

    def __init__(self, accelerator: Any, planned: Planned) -> None:
        self._accelerator, self._planned = accelerator, planned
        self.dataset: Any = planned.dataset
        self.sampler = planned.sampler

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
        if self._planned.taken == self.sampler.remaining > 0 and isinstance(self.sampler, OneEpoch):
            raise RuntimeError("The mixture has served all its steps. Loop over it once, and raise steps for more.")
        yield from _placed(self._accelerator, self._planned)
        self.set_epoch(self.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        if not isinstance(self.sampler, OneEpoch):
            self.sampler.set_epoch(epoch)
            self._planned.taken = 0

    def state_dict(self) -> dict[str, Any]:
        """The sampler's state, after the whole steps that have been handed out."""
        return self.sampler.state_dict(self._planned.taken)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sampler.load_state_dict(state)
        self._planned.taken = 0


class _StreamLoader:
    """The same for a stream. It has no length, and every process must call `state_dict`, as `save_state` does."""

    batch_sampler = _Loader.batch_sampler

    def __init__(self, accelerator: Any, streamed: Streamed) -> None:
        self._accelerator, self._streamed, self.dataset = accelerator, streamed, streamed.dataset
        self.state_dict, self.load_state_dict = streamed.state_dict, streamed.load_state_dict
        self.set_epoch = streamed.stream.set_epoch

    @property
    def epoch(self) -> int:
        return self._streamed.stream.epoch

    @property
    def real(self) -> bool:
        return self._streamed.samples > 0

    def __iter__(self) -> Iterator[Any]:
        return _placed(self._accelerator, self._streamed)


def _placed(accelerator: Any, batches: Iterable[Any]) -> Iterator[Any]:
    accelerator.step = 0  # a pass starts with a whole step, even from a state that was saved inside one
    for batch in batches:
        yield (
            send_to_device(batch, accelerator.device, accelerator.non_blocking)
            if accelerator.device_placement
            else batch
        )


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
