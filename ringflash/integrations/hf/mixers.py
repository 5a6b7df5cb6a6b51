"""Finding a model's recurrent and convolutional layers, which Transformers calls mixers."""

from torch import nn

from ringflash.integrations.hf.mixer_functions import CONVOLUTION, SCANS
from ringflash.integrations.hf.modules import globals_of

MAKE_MASK = "create_recurrent_attention_mask"  # what a decoder calls to make its mixers' mask


def mixers(decoder: nn.Module) -> list[nn.Module]:
    """Every mixer has a convolution, and most have a recurrence after it."""
    return [x for x in decoder.modules() if any(isinstance(child, nn.Conv1d) for child in x.children())]


def mixer_fault(decoder: nn.Module) -> str | None:
    """Why the decoder's mixers cannot be split over ranks, or None."""
    for mixer in mixers(decoder):
        name, functions = type(mixer).__name__, globals_of(mixer)
        if has_state(mixer) and functions.keys().isdisjoint(SCANS):
            return (
                f"the recurrence of its {name} is none of those that can be split over ranks: the gated "
                "delta rule, Kimi delta attention and Mamba-2"
            )
        if CONVOLUTION not in functions or MAKE_MASK not in globals_of(decoder):
            return f"the convolution of its {name} mixes neighbouring tokens in code of its own"
    return None


def has_state(mixer: nn.Module) -> bool:
    return any(hasattr(module, "A_log") for module in mixer.modules())  # the decay's rate, in every family
