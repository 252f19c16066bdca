import numpy as np
import pytest

from evenbatch.planning._sorting import ascending, order_of


@pytest.mark.parametrize("largest", [0, 5, 2**40, 2**62])
def test_integers_come_in_the_order_of_a_stable_sort(largest):
    keys = np.random.default_rng(0).integers(-largest, largest + 1, 1000)
    assert np.array_equal(order_of(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("scale", [0, 1e-100, 1, -1e100])
def test_floats_of_either_sign_come_in_the_order_of_a_stable_sort(scale):
    values = np.random.default_rng(0).integers(-99, 99, 1000) * float(scale)
    assert np.array_equal(ascending(values), np.argsort(values, kind="stable"))
