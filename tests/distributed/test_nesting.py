import pytest
import torch

from evenbatch.distributed._nesting import columns_of, outline_of


def columns(output_for, counts):
    return list(columns_of([outline_of(output_for(count)) for count in counts], counts, listed=True))


def each(count):
    return [torch.zeros(5 + number, 3) for number in range(count)]


@pytest.mark.parametrize("counts", [(2, 2), (2, 3), (3, 3)])
def test_a_pair_of_fields_is_not_taken_for_two_items(counts):
    assert columns(lambda count: (each(count), torch.zeros(count, 3)), counts) == [(0,), (1,)]
    assert columns(lambda count: [each(count), torch.zeros(count, 3)], counts) == [(0,), (1,)]
    assert columns(lambda count: (each(count), each(count)), counts) == [(0,), (1,)]
    assert columns(lambda count: tuple(each(count)), counts) == [()]


def test_a_tuple_with_a_list_for_each_item_is_refused():
    with pytest.raises(ValueError, match="Return a list of them"):
        columns(lambda count: tuple(each(2) for _ in range(count)), (2, 3))
