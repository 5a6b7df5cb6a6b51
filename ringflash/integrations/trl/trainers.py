"""TRL's SFT, DPO, KTO and reward trainers on rings. Their losses and metrics are TRL's own code."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import trl
from torch import nn

from ringflash.integrations.hf.enabling import enable
from ringflash.integrations.hf.parts import transformer_in
from ringflash.integrations.hf.patching import replaced_method
from ringflash.integrations.hf.record import record_of, required_record
from ringflash.integrations.hf.trainer.mixin import RingMixin
from ringflash.integrations.trl import fused_head


class TRLMixin(RingMixin):
    """Adds what TRL's trainers have beyond Trainer: a fused head, a reference model and more metrics."""

    _reference: nn.Module | None = None

    @property
    def ref_model(self) -> nn.Module | None:
        return self._reference

    @ref_model.setter
    def ref_model(self, model: nn.Module | None) -> None:
        """Enable the reference at once, since TRL may already run it within `__init__`."""
        if model is not None:
            self._enable_frozen(model)
        self._reference = model

    @property
    def _models(self) -> list[nn.Module]:
        """The models that a step splits over the ring."""
        return [model for model in (self.model, self.ref_model) if model is not None]

    def _enable_frozen(self, model: nn.Module) -> None:
        """Give a model that is not trained the trained one's options, unless the user has enabled it."""
        if record_of(model) is None:
            options = required_record(self.model, type(self).__name__).options
            enable(model, **vars(replace(options, checkpointing=False, offload=False, ring=None)))

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        if not self._evaluates_filler:
            return super().prediction_step(*args, **kwargs)
        earlier = copy.deepcopy(self._metrics["eval"])
        results = super().prediction_step(*args, **kwargs)
        self._metrics["eval"] = earlier
        return results

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        if self._evaluates_rings_apart:  # Each ring has a list of values for each metric, one a batch.
            metrics = self._metrics["eval"]
            everyone = self._processes.from_all_rings(list(metrics.items()))
            metrics.clear()
            for name, values in everyone:
                metrics[name] += values
        return output

    @contextmanager
    def _ring_step(self) -> Iterator[None]:
        with super()._ring_step(), ExitStack() as stack:
            for model in self._models:
                stack.enter_context(fused_head.on_ring(model, self.ring))
            yield


class SFTTrainer(TRLMixin, trl.SFTTrainer):
    """TRL's SFTTrainer, with `ring=`. Each ring counts as one device."""


class _PreferenceMixin(TRLMixin):
    """DPO and KTO may compute their reference's log-probabilities before the first step."""

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        with self._ring_step():
            return super().compute_ref_log_probs(*args, **kwargs)


class DPOTrainer(_PreferenceMixin, trl.DPOTrainer):
    """TRL's DPOTrainer, with `ring=`. Each ring counts as one device."""


class KTOTrainer(_PreferenceMixin, trl.KTOTrainer):
    """TRL's KTOTrainer, with `ring=`. Each ring counts as one device, also in the estimate of the KL term."""


class RewardTrainer(TRLMixin, trl.RewardTrainer):
    """TRL's RewardTrainer, with `ring=`. Each ring counts as one device."""

    @contextmanager
    def _ring_step(self) -> Iterator[None]:
        core = transformer_in(self.model)
        with super()._ring_step(), replaced_method(core, "forward", partial(_without_margin, core.forward)):
            yield


def _without_margin(forward: Any, *args: Any, margin: Any = None, **kwargs: Any) -> Any:
    """TRL passes `margin` to the model too, which would refuse a tensor that it does not read."""
    return forward(*args, **kwargs)
