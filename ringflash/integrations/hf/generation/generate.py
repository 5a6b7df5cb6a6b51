"""`model.generate` on an enabled model, on one rank or across a ring."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ringflash.base.checks import instance_of
from ringflash.distributed.consistency import check_agreement
from ringflash.distributed.signatures import signature_of
from ringflash.integrations.hf import families, internals
from ringflash.integrations.hf.generation.ring_cache import RingCache
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patches import attention
from ringflash.integrations.hf.patching import Arguments, Forward, by_name
from ringflash.integrations.hf.record import Record
from ringflash.ring import Ring

# Settings that cannot work across a ring, with the value that they must keep.
_NOT_ACROSS_A_RING = {
    "assistant_model": None,
    "cache_implementation": None,
    "max_time": None,
    "output_hidden_states": False,
    "prompt_lookup_num_tokens": None,
    "use_cache": True,
}
_OWN_CACHE = {"use_cache": True, "cache_implementation": None}  # These replace the model's defaults.
_MEDIA = ("pixel_values", "input_features", "input_values")
_COMPARED = (Tensor, int, float, str)  # the kinds of argument that ranks can check against each other


def generate(record: Record, model: PreTrainedModel, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    ring, cache = kwargs.pop("ring", None), internals.cache_in(kwargs)
    if ring is None and isinstance(cache, RingCache):
        ring = cache.ring
    if ring is not None:
        instance_of("ring", ring, Ring)
    with record.using_ring(None):  # The ring of `enable` is for training.
        if ring is None or ring.size == 1:
            return stock(*args, **kwargs)
        return _generate_across(ring, record.parts, stock, by_name(stock, args, kwargs))


def _generate_across(ring: Ring, parts: ModelParts, stock: Forward, kwargs: Arguments) -> Any:
    cache = internals.cache_in(kwargs)
    _check_across(ring, parts, kwargs)
    if cache is None:
        cache = kwargs[internals.CACHE] = RingCache(ring)
    with _synchronized(ring, kwargs), cache.serving(parts.model):
        return stock(**kwargs | _OWN_CACHE)


def _check_across(ring: Ring, parts: ModelParts, kwargs: Arguments) -> None:
    model = parts.model
    families.check_parallelism(parts, ring)
    if parts.mixers:
        raise ValueError(
            f"{type(model).__name__} cannot generate across a ring: the ring's cache holds no state for its "
            f"{type(parts.mixers[0]).__name__} layers. Leave out ring, and it generates on one rank."
        )
    settings = vars(model.generation_config) | _OWN_CACHE
    if given := kwargs.get("generation_config"):
        settings |= {name: value for name, value in vars(given).items() if value is not None}
    for name, allowed in _NOT_ACROSS_A_RING.items():
        value = kwargs.get(name, settings.get(name))
        if value not in (None, allowed):
            raise ValueError(
                f"{name}={value!r:.40} does not work across a ring. Pass {name}={allowed}, or leave out ring."
            )
    if media := [name for name in kwargs if name.startswith(_MEDIA) and kwargs[name] is not None]:
        raise ValueError(f"{media[0]} was passed, but a ring generates from text alone. Leave out ring.")
    if getattr(model.config.get_text_config(), "attention_chunk_size", None):
        raise ValueError("A model with attention_chunk_size cannot generate across a ring. Leave out ring.")
    cache = internals.cache_in(kwargs)
    if cache is not None and getattr(cache, "ring", None) is not ring:
        raise ValueError(
            f"A {type(cache).__name__} is not shared by this ring. Pass no cache: the ring makes one."
        )
    attention.check_enabled(model)


@contextmanager
def _synchronized(ring: Ring, arguments: Arguments) -> Iterator[None]:
    """Check that all ranks make the same call, and give them the first rank's random seed."""
    check_agreement(
        ring.comm, signature_of(**{name: x for name, x in arguments.items() if isinstance(x, _COMPARED)})
    )
    seed = int(ring.comm.all_gather(torch.randint(2**62, (1,), device="cpu"), "share a seed")[0])
    gpus = [ring.device.index] if ring.device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        yield
