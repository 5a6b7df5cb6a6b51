"""`ringflash verify`: whether a model's loss and gradients on a ring are stock Transformers'.

With `--sampled-backward` it shows what that option skips and costs instead.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import psutil
import torch
import transformers

from ringflash.base import cgroups
from ringflash.base.checks import checked_tolerance
from ringflash.commands.limits import Checked, Limits
from ringflash.commands.loading import model_class, reading_weights
from ringflash.commands.out_of_memory import explaining_memory
from ringflash.commands.train import context, recipe, settings
from ringflash.commands.train import options as training
from ringflash.commands.train.model import read_config
from ringflash.commands.verify import sampling, shrinking
from ringflash.commands.verify.gradients import gradient_errors
from ringflash.distributed import bootstrap, job
from ringflash.distributed.errors import RingFaultError
from ringflash.integrations.hf import families
from ringflash.integrations.hf.configs import context_of
from ringflash.integrations.hf.parts import ModelParts
from ringflash.ring import Ring

_TOLERANCE = 2e-3  # Rounding in float32 stays far below it, and a token that is split wrongly far above.
_BYTES_PER_WEIGHT = 20  # in float32: the weight, two gradients, a flat copy of one, and room to work
_OF_A_RUN = ("model", "trust_remote_code", "sampled_backward", "data", "join")


@dataclass(frozen=True)
class Options(Checked):
    recipe: str | None = None
    model: str | None = None
    """A model's name or folder. Default: the recipe's."""
    ranks: int | None = None
    """Processes to start on this machine. They share its GPUs if there are too few.
    Default: 2, or with --sampled-backward as for train."""
    tokens: Annotated[int, Limits(at_least=16)] | None = None
    """The text tokens of the sample, which has three packed documents, and images if the model takes them.
    Default: 256, or with --sampled-backward as for train."""
    shrink: bool = False
    """Check a tiny model of the same architecture even if the weights fit. Its windows are short too."""
    tiled_loss: bool = True
    """As for hf.enable."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""

    sampled_backward: bool | float = False
    """Show the share of tiles that this tolerance keeps, and the gradient's error beside that of bfloat16, on
    the first sequence that a run would train on. Alone, the flag means 0.02."""
    data: tuple[str, ...] = ()
    """The data of that run, as for train. A recipe has the other options for reading it."""
    join: bool = False
    """Make each folder of data one document."""

    def __post_init__(self) -> None:
        if self.ranks is None:  # Whether a call is sampled depends on each rank's share of it.
            object.__setattr__(self, "ranks", training.Options().ranks if self.sampled_backward else 2)
        super().__post_init__()
        if not (self.model or self.recipe):
            raise ValueError("--model is required, unless a recipe gives it.")
        if checked_tolerance(self.sampled_backward) and (self.shrink or not self.tiled_loss):
            raise ValueError("--sampled-backward takes neither --shrink nor --no-tiled-loss. Drop one.")
        if (self.data or self.join) and not self.sampled_backward:
            raise ValueError("--data and --join need --sampled-backward. Without it, tokens are random.")

    @staticmethod
    def from_recipe(given: dict[str, Any]) -> dict[str, Any]:
        return given


def main(options: Options) -> None:
    transformers.logging.disable_progress_bar()
    run = recipe.read(options.recipe)[0] if options.recipe else training.Options()
    run = replace(run, **{name: getattr(options, name) for name in _OF_A_RUN if getattr(options, name)})
    ring = Ring()
    if options.sampled_backward:
        _show_sampling(replace(run, tokens=options.tokens or run.tokens), ring)
    else:
        _check_exactness(run, options, ring)


def _show_sampling(run: training.Options, ring: Ring) -> None:
    with explaining_memory(
        f"rank {ring.rank} ran out of memory. Each holds all the weights and their gradients in float32. "
        "Use fewer --tokens, or a smaller model of the same family."
    ):
        text = sampling.comparison(run, ring)
    if ring.rank == 0:
        print(text)


def _check_exactness(run: training.Options, options: Options, ring: Ring) -> None:
    if run.model is None:
        raise ValueError(f"{options.recipe} names no model. Pass --model.")
    model, weights = _model(run.model, _config_of(run, ring), run.trust_remote_code, options.shrink, ring)
    name = f"{type(model).__name__} ({weights})"
    given = {"strategy": "zigzag", "tiled_loss": options.tiled_loss, "allow_untested": True}
    try:
        errors = gradient_errors(model.to(ring.device).eval(), ring, options.tokens or 256, **given)
    except (ValueError, RingFaultError):
        raise
    except Exception as error:  # A model's own code can fail in any way on what it does not expect.
        raise ValueError(f"{name} could not be checked: {type(error).__name__}: {error}") from error
    worst = max(errors, key=lambda what: errors[what])
    found = f"the largest relative error is {errors[worst]:.1e}, in {worst}"
    if errors[worst] > _TOLERANCE:
        raise ValueError(f"{name} is not exact on {ring.size} rank(s): {found}. Do not train it on a ring.")
    if ring.rank == 0:
        print(f"{name} is exact on {ring.size} rank(s): {found}.")
        if not families.is_tested(ModelParts(model)):
            print("To train it, pass allow_untested=True to hf.enable.")


def _config_of(run: training.Options, ring: Ring) -> Any:
    """The model's config, with the recipe's changes."""
    config = read_config(run)
    if run.rope_scaling:
        chosen = settings.resolve(run, None, ring.device.type == "cuda", True, context_of(config))
        context.extend(config, chosen.tokens, run.rope_scaling)
    return config


def _model(name: str, config: Any, trust: bool, shrink: bool, ring: Ring) -> tuple[Any, str]:
    """The model in float32, and words for where its weights come from."""
    empty = _without_weights(config, trust)
    families.check(ModelParts(empty), allow_untested=True)
    if not shrink and _has_plain_weights(name, config) and _fits(empty, ring):
        given = {"config": config, "dtype": torch.float32, "attn_implementation": "eager"}
        with reading_weights(name):
            model = model_class(config).from_pretrained(name, trust_remote_code=trust, **given)
        return model, "its own weights"
    try:
        config = shrinking.shrink(config)
        empty = _without_weights(config, trust)
    except Exception as error:
        raise ValueError(
            f"The config of {name} cannot be shrunk: {error}. Check a smaller model of its family."
        ) from error
    if not _fits(empty, ring):
        raise ValueError(f"{name} is too large even when shrunk. Check a smaller model of its family.")
    return shrinking.random_model(config, trust), "shrunk, with random weights"


def _without_weights(config: Any, trust: bool) -> Any:
    with torch.device("meta"):
        return model_class(config).from_config(config, trust_remote_code=trust)


def _has_plain_weights(name: str, config: Any) -> bool:
    """Quantized weights have no gradients, and a folder may hold only a config."""
    is_stored = not Path(name).is_dir() or any(
        x.suffix in (".safetensors", ".bin") for x in Path(name).iterdir()
    )
    return is_stored and not getattr(config, "quantization_config", None)


def _fits(model: Any, ring: Ring) -> bool:
    """Whether every rank can hold the model and its gradients. They may all be on one machine."""
    weights = sum(x.numel() for x in model.parameters())
    host = min(psutil.virtual_memory().available, cgroups.memory_room()) / ring.size
    if ring.device.type == "cpu":
        return all(job.gather(_BYTES_PER_WEIGHT * weights < host))
    gpu = torch.cuda.mem_get_info(ring.device)[0] / (ring.size if bootstrap.sharing_gpus() else 1)
    return all(job.gather(_BYTES_PER_WEIGHT * weights < gpu and 4 * weights < host))
