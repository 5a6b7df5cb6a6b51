"""`RingMixin`: what makes a Trainer, or a subclass of it, treat each ring as one process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from accelerate.data_loader import prepare_data_loader
from torch import nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.enabling import enable, is_checkpointed
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patches import attention
from ringflash.integrations.hf.record import record_of, required_record
from ringflash.integrations.hf.trainer import options
from ringflash.integrations.hf.trainer.evaluation import EvaluationBatches
from ringflash.integrations.hf.trainer.processes import RingProcesses, StepAccelerator
from ringflash.integrations.hf.trainer.sharded_saves import ShardedSaves
from ringflash.ring import Ring


class RingMixin(ShardedSaves):
    """Gives a ring's ranks the same batches and, within a step, makes the model split them.

    Put it before the trainer's class. That class then runs unchanged, on whole batches.
    """

    ring: Ring
    _evaluates_rings_apart = True  # False if a batch's results depend on other rings' batches

    def __init__(
        self,
        *args: Any,
        ring: Ring | None = None,
        sampled_backward: bool | float | None = None,
        **kwargs: Any,
    ) -> None:
        self._given_ring = ring
        self._given_options: dict[str, Any] = (
            {} if sampled_backward is None else {"sampled_backward": sampled_backward}
        )
        self._evaluation: EvaluationBatches | None = None
        super().__init__(*args, **kwargs)
        options.check_metrics(self)

    def create_accelerator_and_postprocess(self) -> None:
        """Join the ring here: the model is final now, and TRL may run it before `__init__` returns."""
        if self.model is not None:
            self._adopt(self.model)
        super().create_accelerator_and_postprocess()
        if self.model is not None:
            self._join_ring(self.model)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        self._adopt(model := super().call_model_init(trial))
        if "ring" not in vars(self):
            self._join_ring(model)
        return model

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.ring.size

    def floating_point_ops(self, inputs: Any) -> int:
        return super().floating_point_ops(inputs) / self.ring.size

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._ring_step():
            return super().training_step(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._ring_step():
            return super().prediction_step(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return self._evaluation_batches(partial(super().get_eval_dataloader, eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._evaluation_batches(partial(super().get_test_dataloader, test_dataset))

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        with ExitStack() as stack:
            if isinstance(dataloader, EvaluationBatches):
                stack.enter_context(patch.object(self, "_evaluation", dataloader))
                stack.enter_context(self._processes.alone())
                self.gather_function = partial(dataloader.gather, self._processes)
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        if self.model_wrapped is self.model and not (self.is_in_train or self.is_fsdp_enabled):
            internals.forget_preparation(self.model)
        if isinstance(dataloader, EvaluationBatches) and not dataloader.sized:
            return output._replace(num_samples=dataloader.samples)
        return output

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        options.check_prediction(self)
        return super().predict(*args, **kwargs)

    @property
    def _evaluates_filler(self) -> bool:
        return self._evaluation is not None and self._evaluation.is_filler

    @contextmanager
    def _ring_step(self) -> Iterator[None]:
        """The trainer's own code runs inside this, on a whole batch. Outside it, the model splits nothing."""
        accelerator = StepAccelerator(self.accelerator, self._processes)
        record = required_record(self.model, type(self).__name__)
        record.reapply_lost_patches()  # Trainer applies Liger after the model was enabled.
        with record.using_ring(self.ring), patch.object(self, "accelerator", accelerator):
            yield

    def _adopt(self, model: nn.Module) -> None:
        """Enable the model unless the user has, whose options then stay, apart from those given here."""
        record = record_of(model)
        if record is None:
            enable(model, checkpointing=internals.wants_plain_checkpointing(self.args), **self._given_options)
        elif self._given_options or not attention.is_enabled(record.parts.model):
            enable(model, **vars(record.options) | self._given_options)
        if is_checkpointed(ModelParts(model)):
            internals.turn_off_checkpointing(self.args)
        if self.args.use_liger_kernel:  # The loss is tiled already.
            kernels = self.args.liger_kernel_config or {}
            self.args.liger_kernel_config = {"fused_linear_cross_entropy": False, **kernels}

    def _join_ring(self, model: nn.Module) -> None:
        options.check_arguments(self)
        of_model = required_record(model, type(self).__name__).options.ring
        self.ring = options.checked_ring(self, of_model if self._given_ring is None else self._given_ring)
        self._processes = RingProcesses(self.ring)
        self.accelerator.prepare_data_loader = self._prepare_loader
        self._processes.install(self.accelerator)
        self.gather_function = self.accelerator.gather_for_metrics

    def _evaluation_batches(self, make_loader: Any) -> Any:
        if not self._evaluates_rings_apart:
            return make_loader()
        with patch.object(self.accelerator, "prepare_data_loader", lambda loader, **_: loader):
            return EvaluationBatches(make_loader(), self.ring)

    def _prepare_loader(self, loader: DataLoader[Any], **_: Any) -> DataLoader[Any]:
        """Accelerate's preparation, with a batch for each ring and not for each rank."""
        seed_worker: Any = loader.worker_init_fn
        if "rank" in getattr(seed_worker, "keywords", ()):  # A collator may draw random numbers.
            loader.worker_init_fn = partial(seed_worker, rank=self.ring.data_rank)
        loading = self.accelerator.dataloader_config
        return prepare_data_loader(
            loader,
            self.accelerator.device,
            num_processes=self.ring.data_size,
            process_index=self.ring.data_rank,
            put_on_device=True,
            dispatch_batches=False,
            rng_types=list(self.accelerator.rng_types),
            split_batches=loading.split_batches,
            even_batches=loading.even_batches,
            use_seedable_sampler=loading.use_seedable_sampler,
            data_seed=loading.data_seed,
            non_blocking=loading.non_blocking,
            use_stateful_dataloader=loading.use_stateful_dataloader,
        )
