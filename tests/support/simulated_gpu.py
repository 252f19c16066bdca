"""A second device for machines that have none. The numbers of its tensors are worked out on the CPU.

It refuses what CUDA refuses, such as an operation on tensors of both devices or `.numpy()`, and it counts the calls at
which the host would wait. The fused attention kernels are written from their documentation. It says nothing of real
kernels, streams or NCCL. `switch_on` changes the whole process, so call it in a process of its own.
"""

import sys
import threading
import traceback
from collections import Counter
from contextlib import nullcontext
from itertools import pairwise

import torch
from torch.distributed.checkpoint import filesystem
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

aten, GPU, CPU = torch.ops.aten, None, torch.device("cpu")
calls, waits = Counter(), []  # each operator's count; the line of each wait
kernels = {"flash": True, "efficient": True}  # those that this build has
faults = {}  # for an operator, a function that spoils its result

_AUTOCAST = []  # libraries, which must stay alive
_SAVERS = ("safetensors", "transformers", "huggingface_hub", "peft")
_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
_ASKS_FOR_CTC = [
    getattr(aten, name).Tensor for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss") if hasattr(aten, name)
]
_MIXED = {aten.copy_.default, *_ASKS_FOR_CTC}
_SIZED_BY_DATA = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=GPU, **layout)
        self.values = values
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": GPU} | options)

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        """safetensors and transformers find tied weights by their addresses."""
        saving = sys._getframe(1).f_globals["__name__"].startswith(_SAVERS)
        return self.values.untyped_storage() if saving else super().untyped_storage()

    def data_ptr(self):
        return self.values.data_ptr()

    def __format__(self, style):
        return format(self.item(), style) if not self.ndim else repr(self)

    def __repr__(self):
        return f"OnGpu({self.values})"


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


def _run(function, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    there = any(isinstance(tensor, OnGpu) for tensor in tensors)
    asked = kwargs.get("device")
    lands_there = there if asked is None else torch.device(asked).type == GPU.type
    if not there and not lands_there:
        return function(*args, **kwargs)
    calls[function.overloadpacket.__name__] += 1
    if function.namespace in ("evenbatch", "torch_attn"):  # these operators are made of others
        with _Factories():
            return torch._library.custom_ops.OPDEFS[function.name()]._init_fn(*args, **kwargs)
    if _makes_the_host_wait(function, args, kwargs, there, lands_there):
        ours = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
        waits.append(next(f"{one.filename}:{one.lineno}" for one in reversed(ours) if one.filename != __file__))
    here = [tensor for tensor in tensors if not isinstance(tensor, OnGpu) and (tensor.ndim or tensor is args[0])]
    here = [tensor for tensor in here if tensor.ndim or function._schema.is_mutable]
    if there and here and function not in _MIXED and not (function in _INDEXING and isinstance(args[0], OnGpu)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {function} found {GPU} and cpu")
    plain_args, plain = tree_map(lambda leaf: leaf.values if isinstance(leaf, OnGpu) else leaf, (args, kwargs))
    plain |= {"device": CPU} if asked is not None else {}
    result = _KERNELS.get(function, function)(*plain_args, **plain)
    result = faults.get(function.overloadpacket.__name__, lambda same: same)(result)
    if function is aten.copy_.default:
        return args[0]
    if not lands_there or result is None:
        return result
    result = tree_map(lambda leaf: OnGpu(leaf.resolve_conj()) if torch.is_tensor(leaf) else leaf, result)
    if function is aten._conj.default:
        return result
    return return_and_correct_aliasing(function, args, kwargs, result)


def _makes_the_host_wait(function, args, kwargs, there, lands_there):
    if function is aten._to_copy.default:
        return there != lands_there and (there or not kwargs.get("non_blocking"))
    if function is aten.copy_.default:
        return isinstance(args[0], OnGpu) != isinstance(args[1], OnGpu) and args[1].ndim > 0
    if function in _INDEXING:
        return any(at is not None and (at.dtype == torch.bool or not isinstance(at, OnGpu)) for at in args[1])
    return any(tag in function.tags for tag in _SIZED_BY_DATA)


def _spans(query, key, value, bounds, key_bounds, longest, dropout, seed, scale, left, right):
    """Take (tokens, heads, width). A query's own key is counted from the end of its span."""
    assert bounds.dtype == key_bounds.dtype == torch.int32
    assert (bounds[-1], key_bounds[-1]) == (len(query), len(key))
    assert longest == (bounds.diff().max(), key_bounds.diff().max())
    assert query.dtype == key.dtype == value.dtype and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    draws, pieces = torch.Generator().manual_seed(int(seed) if dropout else 0), []
    key, value = (held.repeat_interleave(query.shape[1] // key.shape[1], 1) for held in (key, value))
    for (a, b), (c, d) in zip(pairwise(bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        ahead = torch.arange(d - c) - torch.arange(d - c - (b - a), d - c)[:, None]
        seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        scores = torch.einsum("qhw,khw->hqk", query[a:b].float(), key[c:d].float()) * scale
        weights = scores.where(seen, -torch.inf).softmax(-1)
        weights = weights * (torch.rand(weights.shape, generator=draws) >= dropout) / (1 - dropout)
        pieces.append(torch.einsum("hqk,khw->qhw", weights.to(value.dtype).float(), value[c:d].float()))
    return torch.cat(pieces).to(query.dtype)


def _gradients(upstream, inputs, *settings):
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with autograd, torch.enable_grad():
        inputs = [held.detach().requires_grad_() for held in inputs]
        return torch.autograd.grad(_spans(*inputs, *settings), inputs, upstream)


def _sides(causal, window_size_left=None, window_size_right=None):
    left, right = (-1 if side is None else side for side in (window_size_left, window_size_right))
    return left, 0 if causal else right


def _flash(query, key, value, bounds, key_bounds, max_q, max_k, dropout, causal, _=False, *, scale, **options):
    window = {name: size for name, size in options.items() if name.startswith("window")}
    assert kernels["flash"], "USE_FLASH_ATTENTION was not enabled for build."
    assert query.dtype in (torch.bfloat16, torch.float16) and not query.shape[-1] % 8
    seed = torch.randint(1 << 62, ()) if dropout else torch.tensor(0)
    settings = bounds, key_bounds, (max_q, max_k), dropout, seed, scale, *_sides(causal, **window)
    return _spans(query, key, value, *settings), torch.empty(0), seed, torch.empty(0), torch.empty(0)


def _flash_backward(upstream, query, key, value, _out, _sums, *rest, scale, **window):
    bounds, key_bounds, max_q, max_k, dropout, causal, seed, _ = rest
    settings = bounds, key_bounds, (max_q, max_k), dropout, seed, scale, *_sides(causal, **window)
    return _gradients(upstream, (query, key, value), *settings)


def _efficient(query, key, value, _bias, bounds, key_bounds, max_q, max_k, dropout, mask, sums=False, *, scale):
    assert kernels["efficient"] and query.shape[2] == key.shape[2] and mask in (0, 2) and not dropout
    mixed = _spans(query[0], key[0], value[0], bounds, key_bounds, (max_q, max_k), 0, 0, scale, *_sides(mask))
    return mixed[None], torch.empty(int(sums)), torch.tensor(0), torch.tensor(0), max_q, max_k


def _efficient_backward(upstream, query, key, value, _bias, _out, *rest, scale):
    bounds, key_bounds, max_q, max_k, sums, _, _, _, mask, _ = rest
    assert len(sums), "the forward pass did not keep its log-sum-exp"
    settings = bounds, key_bounds, (max_q, max_k), 0, 0, scale, *_sides(mask)
    return *(held[None] for held in _gradients(upstream[0], (query[0], key[0], value[0]), *settings)), None


_KERNELS = {
    **dict.fromkeys(_ASKS_FOR_CTC, lambda *_: False),
    aten.histc.default: lambda values, *bins: aten.histc(values.float(), *bins).to(values.dtype),
    aten._flash_attention_forward.default: _flash,
    aten._flash_attention_backward.default: _flash_backward,
    aten._efficient_attention_forward.default: _efficient,
    aten._efficient_attention_backward.default: _efficient_backward,
}


def _can_use_flash(params, debug=False):
    half = params.query.dtype in (torch.bfloat16, torch.float16)
    square = not params.is_causal or params.query.shape[2] == params.key.shape[2]
    fits = params.query.shape[-1] == params.value.shape[-1] <= 256 and square
    return kernels["flash"] and torch.backends.cuda.flash_sdp_enabled() and half and fits


def _can_use_efficient(params, debug=False):
    aligned = not any(held.shape[-1] * held.element_size() % 16 for held in (params.query, params.value))
    fits = aligned and params.query.shape[1] == params.key.shape[1] and params.query.dtype != torch.float64
    return kernels["efficient"] and torch.backends.cuda.mem_efficient_sdp_enabled() and fits


def _lowered(function):
    def kernel(*args, **kwargs):
        def cast(leaf):
            return leaf.bfloat16() if torch.is_tensor(leaf) and leaf.is_floating_point() else leaf

        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
            return function(*tree_map(cast, args), **kwargs)

    return kernel


def switch_on():
    """Make it the device that `device="auto"` picks, and return it."""
    global GPU
    from evenbatch.training import _devices

    module = torch.utils.backend_registration._DummyBackendModule()
    module.get_amp_supported_dtype, module.device = lambda: [torch.bfloat16], lambda _: nullcontext()
    module.get_rng_state = lambda *_: torch.get_rng_state()
    module.set_rng_state = module.manual_seed = module.synchronize = lambda *_: None
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("gpu", module)
    GPU = torch.device("gpu", 0)
    _AUTOCAST.append(torch.library.Library("_", "IMPL"))
    _AUTOCAST[0].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _AUTOCAST.append(torch.library.Library("aten", "IMPL"))
    for name in ("linear", "matmul", "addmm", "conv1d", "scaled_dot_product_attention"):
        _AUTOCAST[1].impl(name, _lowered(getattr(aten, name).default), "AutocastPrivateUse1")
    _devices.device_named = lambda _: GPU
    take_over()
    return GPU


def take_over():
    torch.autograd._engine_run_backward = torch.autograd.set_multithreading_enabled(False).clone()(
        torch.autograd._engine_run_backward
    )
    filesystem._OverlappingCpuLoader = lambda resolve, **_: filesystem._SerialCpuLoader(resolve)  # it needs streams
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.backends.cuda.can_use_flash_attention = _can_use_flash
    torch.backends.cuda.can_use_efficient_attention = _can_use_efficient
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device=)` copies as `to` does
    _Factories().__enter__()
    run = threading.Thread.run

    def run_with_factories(thread):
        torch._C._set_only_lift_cpu_tensors(True)
        with _Factories():
            run(thread)

    threading.Thread.run = run_with_factories
