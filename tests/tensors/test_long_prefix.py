import pytest
import torch

from evenbatch.tensors.attention._spans import AttentionSpec, attend_span


@pytest.mark.parametrize("queries", [1, 300, 1601])
def test_a_span_after_a_long_prefix_attends_as_the_end_of_the_whole_does(queries):
    torch.manual_seed(0)
    query, key, value = inputs = [torch.randn(1, heads, 2100, 8, requires_grad=True) for heads in (2, 1, 1)]
    spec = AttentionSpec(True, 0.3)
    ends = (attend_span(part, key, value, spec, None)[:, :, -queries:] for part in (query[:, :, -queries:], query))
    span, whole = ([end, *torch.autograd.grad(end.sin().sum(), inputs)] for end in ends)
    torch.testing.assert_close(span, whole, rtol=1e-4, atol=1e-4)
