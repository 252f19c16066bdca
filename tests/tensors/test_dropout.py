import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from evenbatch.tensors.attention._spans import AttentionSpec, attend_span


@pytest.mark.parametrize("causal", [False, True])
def test_attention_drops_its_share_of_weights_and_scales_the_rest(causal):
    """With the identity as the value, the output is the weights."""
    torch.manual_seed(0)
    (query, key), value = torch.randn(2, 1, 5, 99, 8), torch.eye(99).expand(1, 5, 99, 99)
    whole = scaled_dot_product_attention(query, key, value, is_causal=causal, scale=0.3)
    state = torch.get_rng_state()
    first, second = (attend_span(query, key, value, AttentionSpec(causal, 0.3, 0.2), None) for _ in range(2))
    torch.testing.assert_close(first, whole * (first > 0) / 0.8)
    assert float((first == 0)[whole > 0].float().mean()) == pytest.approx(0.2, abs=0.01)
    assert float(((first == 0) & (second == 0))[whole > 0].float().mean()) == pytest.approx(0.04, abs=0.005)
    torch.set_rng_state(state)
    assert torch.equal(first, attend_span(query, key, value, AttentionSpec(causal, 0.3, 0.2), None))
