"""Each private name of another library that evenbatch uses is still there, and still means what it did."""

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint
from transformers.integrations import deepspeed

from evenbatch._support import private_torch, private_transformers

from support.tiny_models import made


def test_a_modules_insides():
    module = torch.nn.Sequential(torch.nn.Dropout1d(), torch.nn.SyncBatchNorm(2))
    children, hook = private_torch.children_by_name(module), lambda *_: None
    module.append(torch.nn.ReLU()).register_forward_hook(hook)
    assert list(children) == ["0", "1", "2"] and hook in private_torch.forward_hooks(module)
    assert isinstance(module[0], private_torch.AnyDropout) and isinstance(module[1], private_torch.AnyBatchNorm)
    assert {*private_torch.MODULE_STATE} <= vars(module).keys() and hasattr(module, private_torch.REPLICATE)
    assert isinstance(torch.distributed.fsdp.FullyShardedDataParallel._flat_param, property)


@pytest.mark.parametrize(
    ("operator", "start"),
    [
        ("_flash_attention_forward", "cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask"),
        ("_efficient_attention_forward", "bias cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p"),
    ],
)
def test_the_attention_operators_take_their_arguments_in_the_order_that_we_pass_them(operator, start):
    names = [argument.name for argument in getattr(torch.ops.aten, operator).default._schema.arguments]
    assert " ".join(names).startswith(f"query key value {start}")


def test_autograds_state():
    seen, value = [], torch.ones((), requires_grad=True)
    value.register_hook(lambda _: seen.append(private_torch.is_in_backward_pass()))
    with torch.no_grad(), private_torch.autograd_inside_an_operator():
        (2 * value).backward()
    assert (seen, private_torch.is_in_backward_pass(), private_torch.reducing_ddp()) == ([True], False, None)
    with private_torch.compiler_settings(optimize_ddp=False, trace_numpy=False):
        assert not torch._dynamo.config.optimize_ddp


def test_whether_checkpointing_drops_what_is_saved():
    seen = [private_torch.saved_tensors_are_hooked()]
    run = lambda value: seen.append(private_torch.saved_tensors_are_hooked()) or value  # noqa: E731
    checkpoint(run, torch.ones((), requires_grad=True), use_reentrant=False)
    assert seen == [False, True]


def test_a_models_attention_is_read_and_set():
    model = made("llama")
    assert private_transformers.has_replaceable_attention(model)
    assert private_transformers.attention_of(model.config) == "sdpa"
    config = transformers.LlavaConfig()
    private_transformers.set_attention(config, "eager", with_parts=True)
    private_transformers.set_attention(config, "sdpa", with_parts=False)
    assert [private_transformers.attention_of(part) for part in (config, config.text_config)] == ["sdpa", "eager"]


def test_many_tensors_are_multiplied_in_place():
    private_torch.multiply_all(tensors := [torch.ones(1), torch.ones(2)], 3)
    assert torch.cat(tensors).tolist() == [3, 3, 3]


def test_a_speech_models_frames_and_masks():
    with torch.device("meta"):
        model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(num_hidden_layers=1)).eval()
        parakeet = transformers.ParakeetForCTC(transformers.ParakeetCTCConfig(encoder_config={"num_hidden_layers": 1}))
    assert private_transformers.frames_after_convolutions(model, torch.tensor(16_000)) == 49
    assert private_transformers.frames_after_subsampling(parakeet, torch.tensor([800])).tolist() == [100]
    assert private_transformers.spec_augmented(model, hidden := torch.ones(1, 20, 768)) is hidden


def test_zero3_is_switched_off_for_a_while():
    config = type("Config", (), {"is_zero3": lambda _: True})()
    deepspeed.set_hf_deepspeed_config(config)
    try:
        with private_transformers.without_zero3():
            assert not deepspeed.is_deepspeed_zero3_enabled()
        assert deepspeed.is_deepspeed_zero3_enabled()
    finally:
        deepspeed.unset_hf_deepspeed_config()
