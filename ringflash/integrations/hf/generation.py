"""`model.generate` on an enabled model: across a ring, or replaying a CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ringflash.integrations.hf import attention, families, internals, rope
from ringflash.integrations.hf.calls import by_name
from ringflash.integrations.hf.masks import Local, Rows
from ringflash.integrations.hf.modules import override
from ringflash.integrations.hf.ring_cache import RingCache
from ringflash.ring import Ring
from ringflash.ring.facts import facts_of

# Settings that cannot work across a ring, with the value that they must keep.
_NOT_ACROSS_A_RING = {
    "assistant_model": None,
    "cache_implementation": None,
    "max_time": None,
    "output_hidden_states": False,
    "prompt_lookup_num_tokens": None,
    "use_cache": True,
}
_COMPARED = (Tensor, int, float, str)  # the kinds of argument that ranks can check against each other


def install(model: PreTrainedModel) -> None:
    override(model, "forward", _forward)
    override(model, "generate", _generate)
    override(model, "get_compiled_call", _decoding_call)


def _generate(model: PreTrainedModel, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    ring, cache = kwargs.pop("ring", None), internals.cache_in(kwargs)
    if ring is None and isinstance(cache, RingCache):
        ring = cache.ring
    if not isinstance(ring, Ring | None):
        raise TypeError(f"ring must be a ringflash.Ring, not {type(ring).__name__}.")
    if ring is None or ring.size == 1:
        return stock(*args, **kwargs)
    kwargs = by_name(stock, args, kwargs)
    _check_across(ring, model, kwargs)
    if cache is None:
        kwargs[internals.CACHE] = RingCache(ring)
    with _in_step(ring, kwargs):
        return stock(**kwargs | {"use_cache": True, "cache_implementation": None})


def _check_across(ring: Ring, model: PreTrainedModel, kwargs: dict[str, Any]) -> None:
    settings = kwargs.get("generation_config")
    for name, allowed in _NOT_ACROSS_A_RING.items():
        if (value := kwargs.get(name, getattr(settings, name, None))) not in (None, allowed):
            raise ValueError(
                f"{name}={value!r:.40} does not work across a ring. Leave it out, or leave out ring."
            )
    cache = internals.cache_in(kwargs)
    if cache is not None and getattr(cache, "ring", None) is not ring:
        raise ValueError(
            f"A {type(cache).__name__} is not shared by this ring. Pass no cache: the ring makes one."
        )
    if not attention.is_enabled(model):
        raise ValueError(
            "The model's attention has been changed since hf.enable. Call hf.enable(model) again."
        )


@contextmanager
def _in_step(ring: Ring, arguments: dict[str, Any]) -> Iterator[None]:
    """Check that the ranks make one call, and let all of them sample as the first one would."""
    ring.link.agree(facts_of(**{name: x for name, x in arguments.items() if isinstance(x, _COMPARED)}))
    seed = int(ring.link.all_gather(torch.randint(2**62, (1,), device="cpu"), "share a seed")[0])
    gpus = [ring.device.index] if ring.device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        yield


def _forward(model: PreTrainedModel, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    cache = internals.cache_in(kwargs)
    if not isinstance(cache, RingCache):
        return stock(*args, **kwargs)
    if args or kwargs.get("position_ids") is None:
        raise ValueError("A ring's cache serves model.generate alone.")
    outputs = stock(**cache.step(kwargs))
    outputs.logits = cache.last_logits(outputs.logits)
    return outputs


def _decoding_call(model: PreTrainedModel, stock: Callable[..., Any], compile_config: Any = None) -> Any:
    """What `generate` calls for each new token, given a static cache on a GPU."""
    if compile_config is not None or not attention.is_enabled(model):
        return stock(compile_config)
    return _Graphed(model) if _is_capturable(model) else model


def _is_capturable(model: PreTrainedModel) -> bool:
    """Whether a step launches the same kernels each time, with no host synchronisation."""
    return (
        families.is_tested(model)
        and model.device.type == "cuda"
        and not model.training
        and not hasattr(model.config, "num_local_experts")
        and not rope.follows_length(model.get_decoder())
        and getattr(model, "hf_quantizer", None) is None
        and all(x.device == model.device and type(x) is torch.nn.Parameter for x in model.parameters())
        and not any(hasattr(x, "ds_id") for x in model.parameters())
    )


class _Graphed:
    """Runs one `generate` call's steps: the first plainly, to compile kernels; the rest as a CUDA graph."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._rows: Rows | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: dict[str, Tensor] = {}
        self._outputs: Any = None

    def __call__(self, **arguments: Any) -> Any:
        if not _is_one_plain_step(arguments):
            return self._model(**arguments)
        first = self._rows is None
        self._rows = self._rows or _rows_in(arguments.get("attention_mask"))
        if not self._rows.only_left_padded:
            return self._model(**arguments)
        # Left padding never changes, and the lengths are read from the cache inside the graph.
        step = partial(self._model, **arguments | {"attention_mask": self._rows})
        if first:
            return step()
        with torch.cuda.device(self._model.device):
            if self._graph is None:
                self._inputs = {name: x.clone() for name, x in arguments.items() if isinstance(x, Tensor)}
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                    self._outputs = step(**self._inputs)
            for name, buffer in self._inputs.items():
                buffer.copy_(arguments[name])
            self._graph.replay()
        return self._outputs


def _is_one_plain_step(arguments: dict[str, Any]) -> bool:
    cache, ids = internals.cache_in(arguments), arguments.get("input_ids")
    return (
        ids is not None
        and ids.shape[1] == 1
        and arguments.get("position_ids") is not None
        and not isinstance(arguments.get("attention_mask"), Tensor)
        and not arguments.get("output_hidden_states")
        and cache is not None
        and cache.is_compileable
        and not cache.offloading
        and not any(cache.is_sliding)  # Those count their tokens on the host.
    )


def _rows_in(mask: Local | dict[str, Local] | None) -> Rows:
    mask = next(iter(mask.values())) if isinstance(mask, dict) else mask
    return Rows(None) if mask is None else mask.rows
