import pytest
import torch

from evenbatch.integrations.transformers import balance_vision

from support import balanced_jobs, multimodal, vision_jobs
from support.launch import on_ranks


@pytest.mark.parametrize(
    ("family", "counts", "rows"),
    [
        (balanced_jobs.llava, [6, 0], [[6, 3], [0, 3]]),
        (balanced_jobs.llava, [0, 0], [[0, 0], [0, 0]]),
        pytest.param(balanced_jobs.llava, [1, 5], [[1, 3], [5, 3]], marks=pytest.mark.long),
        pytest.param(balanced_jobs.qwen, [6, 0], [[96, 48], [0, 48]], marks=pytest.mark.long),
        (balanced_jobs.qwen, [0, 1, 3], [[0, 16], [12, 20], [48, 24]]),
    ],
)
def test_the_loss_and_gradients_are_unchanged_and_the_tower_is_shared(family, counts, rows):
    outcomes = on_ranks(len(counts), balanced_jobs.vision, family, counts)
    assert all(isinstance(outcome, tuple) for outcome in outcomes), outcomes
    assert [seen for seen, _, _ in outcomes] == rows
    for _, plain, balanced in outcomes:
        torch.testing.assert_close(balanced, plain, atol=1e-6, rtol=1e-4)


FAMILIES = [
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3",
    "smolvlm",
    "idefics3",
]
WAYS = ["DDP", "DDP, recomputed", "FSDP2", "FSDP2, recomputed, unpadded"]


@pytest.mark.parametrize(
    ("names", "ways"),
    [(["qwen3_vl", "smolvlm"], WAYS[-1:]), pytest.param(FAMILIES, WAYS, marks=pytest.mark.long)],
)
def test_a_rank_with_only_text_hangs_no_other_and_spoils_no_gradient(names, ways):
    assert on_ranks(2, vision_jobs.with_a_rank_of_text, names, ways) == ["same"] * 2


def test_another_family_is_refused_with_no_false_advice():
    with pytest.raises(ValueError, match=r"not this InternVLForConditionalGeneration\. Leave it out"):
        balance_vision(multimodal.tiny("internvl"))


def test_an_unknown_model_is_refused():
    with pytest.raises(ValueError, match="not this Linear"):
        balance_vision(torch.nn.Linear(1, 1))
