import pytest
import torch

from evenbatch.tensors import concat, padding_free
from evenbatch.tensors.attention import _spans

from support import gpu_jobs
from support.launch import apart
from support.tiny_models import answers, made, on

simulated = pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this PyTorch has no devices written in Python",
)


@simulated
@pytest.mark.parametrize("has_flash", [True, False], ids=["linux", "windows"])
def test_a_layer_takes_one_kernel_wherever_pytorch_has_one_and_a_forward_waits_once(has_flash):
    found = apart(gpu_jobs.kernels_and_waits, has_flash)
    flash = dict.fromkeys(gpu_jobs.MODELS, (2, 0))
    efficient = {"llama": (0, 2), "gemma with heads of 256": (0, 2), "modernbert": (0, 1)}
    expected = flash | {"gemma2": (0, 0)} if has_flash else dict.fromkeys(flash, (0, 0)) | efficient
    assert {name: tuple(calls) for name, (calls, _, _) in found.items()} == expected
    assert [waits for _, each, _ in found.values() for waits in each if len(waits) > 1] == []
    assert max(error for _, _, error in found.values()) < 0.05


@simulated
def test_a_kernel_that_fails_or_differs_is_replaced_with_one_warning():
    found = apart(gpu_jobs.with_faulty_kernels)
    assert all(error < 0.03 for _, _, error, _ in found.values())
    assert [found["none"][at] for at in (0, 1, 3)] == [[], 2, True]
    for fault, words in {"raises": "no kernel image", "output": "its output", "gradient": "its gradient"}.items():
        assert [words in message for message in found[fault][0]] == [True]
    assert ["its dropout" in message for message in found["dropout"][0]] == [True]
    assert [(calls, passed) for _, calls, _, passed in found.values()][1:] == [(0, False)] * 4


@simulated
@pytest.mark.long
def test_the_checks_of_batches_and_resuming_pass_on_a_second_device(tmp_path):
    batches, resumed = apart(gpu_jobs.checks, tmp_path)
    assert all("bfloat16" in detail for detail in batches) and "unbroken" in resumed


def test_cudnn_is_kept_out_of_the_calls_for_each_sample(monkeypatch, device):
    model, plain, allowed = padding_free(made("llama4").to(device)), _spans.functional.scaled_dot_product_attention, []

    def watched(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return plain(*arguments, **options)

    row = on(device, concat(answers()))
    model(**row)  # where there are fast kernels, they are tried in this call
    monkeypatch.setattr(_spans.functional, "scaled_dot_product_attention", watched)
    model(**row)
    assert set(allowed) == {False} and torch.backends.cuda.cudnn_sdp_enabled()
