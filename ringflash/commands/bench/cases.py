"""One attention call to time, written as words: "32K", "8x2K,heads=32:1,dim=64" or "32K,documents,fp8"."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ringflash.base import textfiles
from ringflash.base.masks.spec import MaskSpec
from ringflash.commands.plan.documents import MEDIAN, log_normal_documents
from ringflash.kernels import BACKENDS

_OPTIONS = ("alibi", "softcap", "dropout", "deterministic", "fp8", "sampled")
_SWITCHES = ("full", *_OPTIONS, "float16", "float32", *BACKENDS)
_COUNT = r"[1-9]\d{0,8}[KM]?"
_SETTINGS = {
    "heads": f"{_COUNT}:{_COUNT}",
    "dim": f"{_COUNT}(:{_COUNT})?",
    "window": _COUNT,
    "documents": r"\d{0,9}",
    "median": _COUNT,
}


@dataclass(frozen=True)
class Case:
    """Causal and bfloat16, with 32 query heads on 8 of size 128, unless a word says otherwise."""

    text: str
    batch: int
    tokens: int
    heads: tuple[int, ...] = (32, 8)
    dims: tuple[int, ...] = (128,)  # of the keys, and of the values if that differs
    window: int | None = None
    documents: int | None = None  # the seed of their lengths
    switches: frozenset[str] = frozenset()
    median: int = MEDIAN  # of those lengths

    @staticmethod
    def parse(text: str) -> "Case":
        size, *words = text.split(",")
        if not re.fullmatch(f"({_COUNT}x)?{_COUNT}", size):
            raise ValueError(
                f"The case {text!r} must start with TOKENS or BATCHxTOKENS, such as 32K or 8x2K."
            )
        given = {name: value for name, _, value in (word.partition("=") for word in words)}
        textfiles.check_keys(given, [*_SETTINGS, *_SWITCHES], f"The case {text!r}")
        for name, value in given.items():
            if not re.fullmatch(_SETTINGS.get(name, ""), value):
                raise ValueError(
                    f"The case {text!r} cannot have {name}={value}. Write heads=32:8, dim=128, dim=192:128, "
                    "window=4K, documents=SEED or median=400, and the other words without a value."
                )
        batch, tokens = (1, *_counts(size, "x"))[-2:]
        heads, dims = _counts(given.get("heads", "32:8"), ":"), _counts(given.get("dim", "128"), ":")
        window = _counts(given["window"], ":")[0] if "window" in given else None
        seed = int(given.get("documents") or 0) if given.keys() & {"documents", "median"} else None
        [median], switches = _counts(given.get("median", str(MEDIAN)), ":"), given.keys() & _SWITCHES
        return Case(text, batch, tokens, heads, dims, window, seed, frozenset(switches), median)

    @cached_property
    def mask(self) -> MaskSpec:
        seed = self.documents
        documents = None if seed is None else (tuple(log_normal_documents(self.tokens, seed, self.median)),)
        return MaskSpec("full" not in self.switches, self.window, documents)

    @cached_property
    def spans(self) -> tuple[Tensor, Tensor]:
        [part] = self.mask.parts(self.tokens, self.tokens)
        return part.lo[0], part.hi[0]

    @property
    def flops(self) -> dict[str, int]:
        """The FLOPs of each pass, on the unmasked pairs. Backward counts five matmuls."""
        pairs = self.batch * self.heads[0] * int((self.spans[1] - self.spans[0]).sum())
        dim, value_dim = self.dims[0], self.dims[-1]
        return {"forward": 2 * pairs * (dim + value_dim), "backward": 2 * pairs * (3 * dim + 2 * value_dim)}

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, min(self.switches & {"float16", "float32"}, default="bfloat16"))

    def inputs(self, device: torch.device, seed: int = 0) -> list[Tensor]:
        """Random q, k, v and dout."""
        (heads, kv_heads), dim, value_dim = self.heads, self.dims[0], self.dims[-1]
        dtype, generator = self.dtype, torch.Generator(device).manual_seed(seed)
        return [
            torch.randn(self.batch, self.tokens, *shape, generator=generator, dtype=dtype, device=device)
            for shape in ((heads, dim), (kv_heads, dim), (kv_heads, value_dim), (heads, value_dim))
        ]

    def options(self, device: torch.device) -> dict[str, Any]:
        """The keyword arguments of `ringflash.attention` for this case."""
        slopes = torch.logspace(-8 / self.heads[0], -8, self.heads[0], base=2, device=device)
        options: dict[str, dict[str, Any]] = {
            "alibi": {"alibi_slopes": slopes},
            "softcap": {"softcap": 50.0},
            "dropout": {"dropout": 0.1},
            "deterministic": {"deterministic": True},
            "fp8": {"precision": "fp8"},
            "sampled": {"sampled_backward": True},
            **{name: {"backend": name} for name in BACKENDS},
        }
        chosen = {
            key: value for word in sorted(self.switches) for key, value in options.get(word, {}).items()
        }
        if self.mask.documents:
            chosen["documents"] = torch.tensor(self.mask.documents)
        return {"causal": self.mask.causal, "window": self.window, **chosen}


def _counts(text: str, separator: str) -> tuple[int, ...]:
    units = {"K": 1 << 10, "M": 1 << 20}
    return tuple(int(word.rstrip("KM")) * units.get(word[-1], 1) for word in text.split(separator))
