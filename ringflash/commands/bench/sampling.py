"""`ringflash bench sampling`: the sampled backward pass on a real model. Random inputs skip nothing."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor

import ringflash
from ringflash.commands.bench import flash_attention, liger, models, sampled_layers
from ringflash.commands.bench.report import Figure, ReportOptions, report
from ringflash.commands.bench.sampled_layers import EXACT, Layer
from ringflash.commands.bench.timing import default_device
from ringflash.commands.limits import Count, Limits, Tokens
from ringflash.commands.loading import Pretrained
from ringflash.commands.train import options as training
from ringflash.commands.verify.sampling import first_sequence, gradient_of
from ringflash.integrations import hf
from ringflash.ring.batch.packing import IGNORED

Task = Literal["errors", "attention", "step", "ring"]


@dataclass(frozen=True)
class Options(ReportOptions):
    model: str | None = None
    """A trained model's name or folder."""
    rope_scaling: dict[str, Any] | None = None
    """Changes to RoPE, as for train."""
    data: tuple[str, ...] = ()
    """Data as for train, whose first document must be long enough. Each folder is one document."""
    tokens: tuple[Tokens, ...] = (32768,)
    """How much of that document the model reads."""
    targets: Count | None = None
    """Learn only this many tokens at the end, as in a long prompt with a short answer."""
    tolerances: tuple[Annotated[float, Limits(more_than=0, less_than=1)], ...] = (0.02,)
    """The values of sampled_backward to compare with the exact pass."""
    tasks: tuple[Task, ...] = ("errors", "attention", "step")
    """The gradients' errors; attention's time, on one device or on each rank of a ring; and a step's time."""
    ring_size: Count = 8
    """The ranks of that ring. They take turns on one GPU, without transfers."""
    rounds: Count = 3
    """How many times each entrant is timed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model is None or not self.data:
            raise ValueError("bench sampling needs a trained --model, and --data with a long document.")


def main(options: Options) -> None:
    figures = (figure for tokens in options.tokens for figure in _figures(options, tokens))
    report("Sampled backward pass", figures, options)


def _figures(options: Options, tokens: int) -> Iterator[Figure]:
    pretrained, batch = _inputs(options, tokens)
    case = f"{tokens:,} tokens" + (f", {options.targets:,} targets" if options.targets else "")
    entrants = {f"tolerance {x:g}": x for x in options.tolerances}
    if {*options.tasks} - {"step"}:
        model = _enabled(pretrained, 0.0)
        exact, layers = _with_layers(model, batch)
        if "errors" in options.tasks:
            for name, tolerance in entrants.items():
                sampled = gradient_of(hf.enable(model, checkpointing=True, sampled_backward=tolerance), batch)
                yield Figure(case, name, "% of tiles kept", 100 * sampled.kept)
                yield Figure(case, name, "% error of the model's gradient", 100 * sampled.error(exact))
            yield from sampled_layers.errors(case, layers, entrants)
        joined = sampled_layers.side_by_side(layers)
        del model, layers
        if "attention" in options.tasks:
            yield from sampled_layers.times(case, joined, entrants, options.rounds)
        if "ring" in options.tasks:
            yield from sampled_layers.ring_times(case, joined, entrants, options.rounds, options.ring_size)
        del joined
    if "step" in options.tasks:
        yield from _steps(case, pretrained, batch, entrants, options.rounds)


def _inputs(options: Options, tokens: int) -> tuple[Pretrained, dict[str, Tensor]]:
    run = training.Options(
        model=options.model, rope_scaling=options.rope_scaling, data=options.data, join=True, tokens=tokens
    )
    pretrained, batch = first_sequence(run, default_device())
    if batch.pop("position_ids").max() + 1 < tokens:
        raise ValueError(f"the first document of --data has fewer than {tokens:,} tokens. Pass a longer one.")
    batch["labels"][:, : -(options.targets or tokens)] = IGNORED
    return pretrained, batch


def _loaded(pretrained: Pretrained) -> Any:
    device = default_device()
    return pretrained.model("bfloat16" if device.type == "cuda" else "float32").to(device).train()


def _enabled(pretrained: Pretrained, tolerance: float) -> Any:
    return hf.enable(_loaded(pretrained), checkpointing=True, sampled_backward=tolerance)


def _with_layers(model: Any, batch: dict[str, Tensor]) -> tuple[Any, list[Layer]]:
    """The model's gradient, and what each layer's attention got in both passes, from the last layer on."""
    layers: list[Layer] = []
    attention = ringflash.attention

    def watched(q: Tensor, k: Tensor, v: Tensor, scale: float | None, **options: Any) -> Tensor:
        out, inputs = attention(q, k, v, scale=scale, **options), [x.detach() for x in (q, k, v)]
        out.register_hook(lambda dout: layers.append(Layer(inputs, dout, scale or q.shape[3] ** -0.5)))
        return out

    with patch.object(ringflash, "attention", watched):
        return gradient_of(model, batch), layers


def _steps(
    case: str, pretrained: Pretrained, batch: dict[str, Tensor], entrants: dict[str, float], rounds: int
) -> Iterator[Figure]:
    """Every entrant checkpoints all layers. The learning rate is 0, so each step is the same."""
    first_steps = {}
    peer = next(filter(flash_attention.installed, flash_attention.MODULES), None)
    peers = {f"Liger, {peer}": None} if peer and liger.can_run() and liger.knows(pretrained.config) else {}
    for name, tolerance in (entrants | {EXACT: 0.0} | peers).items():
        with ExitStack() as stack:
            if tolerance is None:
                model = _loaded(pretrained)
                model.set_attn_implementation(flash_attention.IN_TRANSFORMERS[str(peer)])
                model.gradient_checkpointing_enable()
                stack.enter_context(liger.applied(model))
            else:
                model = _enabled(pretrained, tolerance)
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
            steps = [models.step(model, optimizer, batch) for _ in range(1 + rounds)]
        first_steps[name] = steps[0][1]
        models.check_first_steps(case, {who: {"loss": x["loss"]} for who, x in first_steps.items()}, 0.02)
        models.check_first_steps(case, first_steps, 0.02 + 2 * max(entrants.values()))  # Sampling adds noise.
        seconds = statistics.median(step[0] for step in steps[1:])
        yield Figure(case, name, "tokens/s of a step", batch["input_ids"].numel() / seconds)
