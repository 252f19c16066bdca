from itertools import count

import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils import data
from transformers import trainer_pt_utils as grouped

from evenbatch.integrations._loader_checks import check_loader, check_sampler

DATASET = range(1003)
LENGTHS = [1 + number % 50 for number in DATASET]


class Reversed(data.Sampler):
    def __iter__(self):
        return reversed(DATASET)


class Endless(data.SequentialSampler):
    def __iter__(self):
        return (number % len(DATASET) for number in count())


class Balanced(data.DistributedSampler):
    def __iter__(self):
        generator = torch.Generator().manual_seed(self.epoch)
        drawn = torch.multinomial(torch.tensor(LENGTHS).float(), self.total_size, True, generator=generator)
        return iter(drawn[self.rank :: self.num_replicas].tolist())


class RepeatedAugmentation(data.DistributedSampler):
    """No rank has a sample twice, and each has its full share."""

    def __iter__(self):
        return iter([number // 2 for number in range(self.total_size)][self.rank :: self.num_replicas])


class Halved(data.DistributedSampler):
    def __iter__(self):
        return iter(list(super().__iter__())[::2])


class Logged(data.DistributedSampler):
    pass


class Fixed(data.DistributedSampler):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.share = list(super().__iter__())

    def __iter__(self):
        return iter(self.share)


@pytest.mark.parametrize("ranks", [1, 2, 16])
def test_a_sampler_is_judged_by_what_it_yields(ranks):
    place, weighted = {"num_replicas": ranks, "rank": ranks - 1}, data.WeightedRandomSampler(LENGTHS, len(DATASET))
    torch.manual_seed(0)
    random_state = torch.get_rng_state()
    for sampler in (
        Reversed(),
        data.SubsetRandomSampler(DATASET),
        data.DistributedSampler(DATASET, drop_last=True, **place),
        Logged(DATASET, **place),
        Fixed(DATASET, ranks, 0),
        DistributedSamplerWrapper(data.RandomSampler(DATASET), **place),
        grouped.LengthGroupedSampler(8, lengths=LENGTHS),
        grouped.DistributedLengthGroupedSampler(8, lengths=LENGTHS, **place),
        grouped.DistributedSamplerWithLoop(DATASET, 8, **place),
    ):
        check_sampler(sampler, DATASET)
    for sampler in (
        weighted,
        Endless(DATASET),
        data.RandomSampler(DATASET, replacement=True),
        data.SubsetRandomSampler(DATASET[1:]),
        DistributedSamplerWrapper(weighted, **place),
        DistributedSamplerWrapper(data.SubsetRandomSampler(DATASET[:900]), **place),
        Balanced(DATASET, **place),
        RepeatedAugmentation(DATASET, **place),
        Halved(DATASET, **place),
    ):
        with pytest.raises(ValueError, match=type(sampler).__name__):
            check_sampler(sampler, DATASET)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_subclass_of_batch_sampler_is_judged_by_its_batches():
    class Doubled(data.BatchSampler):
        def __iter__(self):
            return (batch * 2 for batch in super().__iter__())

    with pytest.raises(ValueError, match="Doubled"):
        check_loader(data.DataLoader(DATASET, batch_sampler=Doubled(data.SequentialSampler(DATASET), 4, False)))
