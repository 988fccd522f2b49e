"""Importing this gives torch a device "sim" with two cards, for tests without a GPU.

Every operator runs its CPU kernel on the card's storages. To charge the card for what a kernel
allocates, the library replaces torch's CPU allocator, so import this only in a child process.

As on CUDA, each card has its own memory limit, counter-based generator and backward thread. Mixing
devices is an error. There are autocast by CUDA's lists, `GradScaler`, `foreach` and fused
optimizers, `native_dropout`, fused attention, `DataParallel`, and CUDA's wording of the error.

Unlike CUDA, it has no caching allocator and so no fragments. It has one stream, and nothing is
asynchronous. It lacks cuDNN, RNNs, sparse tensors and `torch.compile`.
"""

import contextlib
import ctypes
import math
import sys

import torch
import torch.cuda.nccl

from tests.sim.build import library

CARDS = 2
_NO_LIMIT = 16 << 30
_LIMIT, _ALLOCATED, _PEAK, _COUNT, _FAIL_AT, _FAIL_FOR, _FAILURES, _SYNCS = range(8)

_native = ctypes.CDLL(str(library()), mode=ctypes.RTLD_GLOBAL)
_native.sim_counters.restype = ctypes.POINTER(ctypes.c_int64)
_native.sim_generator.restype = ctypes.POINTER(ctypes.c_uint64 * 2)
_native.sim_start(CARDS)


def _index(card=None):
    index = torch.device(card).index if isinstance(card, (str, torch.device)) else card
    return current_device() if index is None else index


def _counters(card=None):
    return _native.sim_counters(_index(card))


def _generator(card=None):
    """Return a card's seed and offset."""
    return _native.sim_generator(_index(card)).contents


# What a test sets and reads


def set_limit(size=None, card=None):
    _counters(card)[_LIMIT] = int(size or _NO_LIMIT)


@contextlib.contextmanager
def limited(*sizes):
    """Limit the first cards to these sizes, in bytes."""
    try:
        for card, size in enumerate(sizes):
            set_limit(size, card)
        yield
    finally:
        for card in range(CARDS):
            set_limit(None, card)


def fail_allocation(n=None, times=1, card=None):
    """Refuse the nth allocation from now, counted from 1, and the `times - 1` after it."""
    counters = _counters(card)
    counters[_FAIL_AT], counters[_FAIL_FOR] = counters[_COUNT] + n if n else 0, times


def allocations(card=None):
    return _counters(card)[_COUNT]


def failures(card=None):
    return _counters(card)[_FAILURES]


def host_syncs(card=None):
    return _counters(card)[_SYNCS]


# What torch expects of a device's module


def is_available():
    return True


is_initialized = is_bf16_supported = is_available


def _is_in_bad_fork():
    return False


def empty_cache():
    """Do nothing, as there is no cache."""


_lazy_init = empty_cache


def device_count():
    return CARDS


def current_device():
    return torch._C._accelerator_getDeviceIndex()


def set_device(card):
    torch._C._accelerator_setDeviceIndex(_index(card))


@contextlib.contextmanager
def device(card):
    before = current_device()
    set_device(card)
    try:
        yield
    finally:
        set_device(before)


def synchronize(card=None):
    _counters(card)[_SYNCS] += 1


def current_stream(card=None):
    return torch.accelerator.current_stream(_index(card))


def stream(_):
    return contextlib.nullcontext()


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def memory_allocated(card=None):
    return _counters(card)[_ALLOCATED]


def max_memory_allocated(card=None):
    return _counters(card)[_PEAK]


def reset_peak_memory_stats(card=None):
    _counters(card)[_PEAK] = memory_allocated(card)


def memory_stats(card=None):
    return torch.accelerator.memory_stats(_index(card))


def mem_get_info(card=None):
    return torch.accelerator.get_memory_info(_index(card))


def get_rng_state(device=None):
    return torch.frombuffer(bytearray(_generator(device)), dtype=torch.uint8)


def set_rng_state(state, device=None):
    ctypes.memmove(_generator(device), torch._C.TensorBase.data_ptr(state), 16)


def manual_seed(seed, card=None):
    _generator(card)[:] = seed, 0


def manual_seed_all(seed):
    for card in range(CARDS):
        manual_seed(seed, card)


torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", sys.modules[__name__])
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


# Fused attention as on CUDA: it saves no matrix, but a seed and an offset to draw again from.
# It is computed on the host, so that the card pays only for the results.


def _weights_and_mask(query, key, bias, rate, is_causal, scale, seed, offset):
    scores = query @ key.mT * (scale or 1 / math.sqrt(query.shape[-1]))
    scores = scores if bias is None else scores + bias
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).tril() == 0, -math.inf)
    weights = scores.softmax(-1).nan_to_num()
    if not rate:
        return weights, 1
    generator = torch.Generator().manual_seed(hash((int(seed), int(offset))) % 2**32)
    return weights, (torch.rand(weights.shape, generator=generator) >= rate) / (1 - rate)


def _on_host(*tensors):
    syncs = [host_syncs(card) for card in range(CARDS)]
    copies = [None if tensor is None else tensor.detach().cpu().float() for tensor in tensors]
    for card, count in enumerate(syncs):
        _counters(card)[_SYNCS] = count
    return copies


def _heads_last(tensor):
    rows, heads, length, width = tensor.shape
    return tensor.new_empty(rows, length, heads, width).transpose(1, 2)


def _attention(query, key, value, bias, with_sums, rate=0.0, is_causal=False, *, scale=None):
    generator = _generator(query.device)
    seed, offset = (generator[0] % 2**62, generator[1]) if rate else (0, 0)
    if rate:  # CUDA's takes its offset before it allocates, and by the size of the matrix.
        generator[1] += 4 * math.ceil(query.shape[:3].numel() * key.shape[2] / 4)
    output, padded = _heads_last(query), math.ceil(query.shape[2] / 32) * 32
    sums = query.new_zeros(*query.shape[:2], padded * with_sums, dtype=torch.float32)
    query, key, value, bias = _on_host(query, key, value, bias)
    weights, mask = _weights_and_mask(query, key, bias, rate, is_causal, scale, seed, offset)
    return output.copy_((weights * mask) @ value), sums, torch.tensor(seed), torch.tensor(offset)


def _attention_backward(
    gradient, query, key, value, bias, output, sums, seed, offset, rate, wanted,
    is_causal=False, *, scale=None,
):  # fmt: skip
    results = [*map(_heads_last, (query, key, value))]
    results.append(bias.new_empty(bias.shape) if wanted[3] else None)
    gradient, query, key, value, bias = _on_host(gradient, query, key, value, bias)
    weights, mask = _weights_and_mask(query, key, bias, rate, is_causal, scale, seed, offset)
    of_weights = gradient @ value.mT * mask
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    scale = scale or 1 / math.sqrt(query.shape[-1])
    of_value = (weights * mask).mT @ gradient
    values = of_scores @ key * scale, of_scores.mT @ query * scale, of_value, of_scores
    pairs = zip(results, values, strict=True)
    return tuple(None if result is None else result.copy_(part) for result, part in pairs)


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("_scaled_dot_product_efficient_attention", _attention, "PrivateUse1")
_kernels.impl(
    "_scaled_dot_product_efficient_attention_backward", _attention_backward, "PrivateUse1"
)
for _key in ("PrivateUse1", "AutogradPrivateUse1"):  # So that `module.to` keeps tied weights tied.
    _kernels.impl("_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout, _key)


# The three copies that `DataParallel` takes from the CUDA build


def _scatter(tensor, cards, sizes, dim, streams):
    parts = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(cards), dim)
    return [part.to(f"sim:{card}") for part, card in zip(parts, cards, strict=False)]


def _gather(tensors, dim, card):
    shape, sizes = list(tensors[0].shape), [tensor.shape[dim] for tensor in tensors]
    shape[dim] = sum(sizes)
    whole = tensors[0].new_empty(shape, device="cpu" if card == -1 else f"sim:{card}")
    for part, tensor in zip(whole.split(sizes, dim), tensors, strict=True):
        part.copy_(tensor)
    return whole


def _broadcast(tensors, cards, _):
    return [[tensor.to(f"sim:{card}") for tensor in tensors] for card in cards]


torch._C._scatter, torch._C._gather, torch._C._broadcast_coalesced = _scatter, _gather, _broadcast
torch.cuda.nccl.is_available = lambda _: False
