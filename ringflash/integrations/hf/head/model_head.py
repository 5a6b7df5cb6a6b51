"""A model's head: all that its forward does between the last hidden states and the logits.

Nothing here knows a model. The model's own forward runs on a tile, with its backbone made to return that
tile, so scales, caps, adapters and hooks apply as they are. Short trial calls show whether the head is a
plain linear layer, which has a faster path, and whether tiles would give the model's own loss.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from ringflash.integrations.hf import adapters, internals
from ringflash.integrations.hf.call import ModelCall, ScoreRequest
from ringflash.integrations.hf.head.router_loss import RouterLoss
from ringflash.integrations.hf.hooks import Hooks
from ringflash.integrations.hf.patching import EarlyExit, Forward, evaluating, is_class_method, replaced_call
from ringflash.integrations.hf.record import Record
from ringflash.integrations.hf.split import FOR_THE_LOSS
from ringflash.ops.memory.loss import AnyHead, Head, summed_loss, target_log_probs, token_scores
from ringflash.ops.memory.tiles import leaves_of

_TRIAL_TOKENS = 4
_NOT_FOR_TILES = (*FOR_THE_LOSS, "skip_logits", "return_dict", "use_cache")

Verdict = TypeVar("Verdict")


class ModelHead:
    """The head of one call.

    Attributes:
        is_stock: whether the model's forward is Transformers' own, with no wrapper around it.
    """

    @torch.compiler.disable
    def __init__(self, record: Record, stock: Forward, call: ModelCall) -> None:
        parts, model = record.parts, record.parts.model
        self._record, self._model, self._stock, self._call = record, model, stock, call
        self._linear, self._modules = parts.head, parts.head_modules
        self._hooks = Hooks(self._modules)
        self._is_linear = type(self._linear).forward is nn.Linear.forward and not self._hooks.user_has_any
        self._is_linear &= is_class_method(self._linear, self._linear.forward)
        self._is_wrapped = not is_class_method(model, stock)
        self.is_stock = internals.is_transformers_own(model) and not self._is_wrapped
        # The arguments that may say what the head does are all but the backbone's inputs.
        self._options = {
            name: x
            for name, x in call.arguments.items()
            if name not in _NOT_FOR_TILES and (name not in parts.keywords or isinstance(x, int | float | str))
        }
        self._outputs_type: Any = None

    @torch.compiler.disable  # Torch 2.11 loses a replaced method at a graph break.
    def summed_loss(self, outputs: Any) -> tuple[Tensor, RouterLoss | None]:
        """The cross-entropy summed over this rank's targets, and the loss that the model would add to it."""
        self._outputs_type, routers, targets = type(outputs), outputs.get("router_logits"), self._call.targets
        router_loss, copies = None, self._call.split.targets.copies if self._call.is_whole else None

        def compute(hidden: Tensor) -> Tensor:
            nonlocal router_loss
            if internals.has_own_loss(self._model):
                self._refuse("has a loss_function of its own")
            trial = "loss with routers" if routers else "loss"
            router_loss = self._verdict(trial, lambda: self._try_loss(hidden, routers))
            if head := self._plain(hidden):
                return summed_loss(hidden.to(head.weight.device), targets, head, copies)
            scores = self._general_scores(hidden)[..., 0]
            return -(scores if copies is None else scores * copies.to(scores.device)).sum()

        return self._hooks.with_weights(compute, self._hidden_states(outputs)), router_loss

    @torch.compiler.disable
    def scores(self, outputs: Any, request: ScoreRequest) -> Tensor:
        """(1, targets, 1 or 2): each target's log-probability and, if asked for, the entropy there."""
        self._outputs_type = type(outputs)

        def compute(hidden: Tensor) -> Tensor:
            head = self._plain(hidden) if request.temperature == 1 and not request.entropy else None
            if head:
                return target_log_probs(hidden.to(head.weight.device), self._call.targets, head)[..., None]
            return self._general_scores(hidden, request.temperature, request.entropy)

        return self._hooks.with_weights(compute, self._hidden_states(outputs))

    def _hidden_states(self, outputs: Any) -> Tensor:
        hidden = outputs.last_hidden_state
        return self._call.split.targets.hidden_states(hidden) if self._call.is_whole else hidden

    def _verdict(self, name: str, trial: Callable[[], Verdict]) -> Verdict:
        """Run a trial, or reuse its verdict if the head is stock and none of its settings has changed.

        A hook, a wrapper or another module could act differently at any step, so it is tried at each.
        """
        model = self._model
        own = (*vars(model).values(), *model.parameters(recurse=False), *model.buffers(recurse=False))
        has_own_tensors = any(isinstance(x, Tensor) for x in own)
        if not (self.is_stock and self._is_linear and len(self._modules) == 1) or has_own_tensors:
            return trial()
        owners = vars(model), vars(model.config), vars(model.config.get_text_config()), self._options
        settings = [{k: x for k, x in owner.items() if isinstance(x, int | float | str)} for owner in owners]
        settings.append({"forward": id(type(model).forward), "loss": id(model.loss_function)})
        verdicts = self._record.head_verdicts
        if name not in verdicts or verdicts[name][0] != settings:
            verdicts[name] = settings, trial()
        return verdicts[name][1]

    def _forward(self, hidden: Tensor, routers: Any = None, **arguments: Any) -> Any:
        """The model's forward, as if its backbone had returned `hidden`, of (tokens, width)."""
        outputs = self._outputs_type(last_hidden_state=hidden[None])
        if routers:
            outputs["router_logits"] = routers
        ids = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
        backbone = self._record.parts.backbone
        with self._hooks.of_user_alone(), replaced_call(backbone, lambda *_, **__: outputs):
            return self._stock(**{"input_ids": ids, **self._options, **arguments, "return_dict": True})

    def _plain(self, like: Tensor) -> Head | None:
        """The head as a linear layer and a cap, if that is all there is to it."""
        if not self._is_linear or type(self._linear.weight) not in (Tensor, nn.Parameter):
            return None
        cap = getattr(self._model.config.get_text_config(), "final_logit_softcapping", None)
        is_plain = self._verdict("plain", lambda: self._try_plain(like, cap))
        return Head(self._linear.weight, self._linear.bias, cap) if is_plain else None

    def _try_plain(self, like: Tensor, cap: float | None) -> bool:
        hidden, logits, received = _trial_hidden(like), self._trial_logits(like), []

        def linear(x: Tensor) -> Tensor:
            received.append(x)
            return logits.clone()

        with replaced_call(self._linear, linear):
            returned = self._forward(hidden.clone()).logits
        expected = torch.tanh(logits / cap) * cap if cap else logits
        if len(received) != 1 or not (_is_close(received[0], hidden[None]) and _is_close(returned, expected)):
            return False
        return not (received[0].requires_grad or returned.requires_grad)  # A learnt scale may still be 1.

    def _general_scores(self, hidden: Tensor, temperature: float = 1.0, entropy: bool = False) -> Tensor:
        """The model's own forward runs on each tile, and again in backward."""
        scores = token_scores(hidden, self._call.targets, self._general(hidden), temperature, entropy)
        adapters.refuse_change_before_backward(self._record.parts, self._modules, scores)
        return scores

    def _general(self, like: Tensor) -> AnyHead:
        hidden = _trial_hidden(like)
        ids = torch.arange(_TRIAL_TOKENS, device=like.device)[None]
        with self._without_dropout():
            logits = self._forward(hidden.clone(), input_ids=ids).logits[0]
            moved = self._forward(hidden.roll(1, 0), input_ids=ids + 1).logits[0]
        if not torch.allclose(moved, logits.roll(1, 0), rtol=0.02, atol=0.02):  # bfloat16's rounding
            self._refuse("has logits that depend on more than each token's last hidden state")
        return AnyHead(lambda tile: self._forward(tile).logits[0], leaves_of(logits), logits.shape[-1])

    def _try_loss(self, like: Tensor, routers: Sequence[Tensor] | None) -> RouterLoss | None:
        """Refuse any loss but the logits' cross-entropy plus the routers' loss, and return the latter."""
        logits, labels = self._trial_logits(like), torch.arange(_TRIAL_TOKENS, device=like.device)[None]
        routers = routers and (_waves(_TRIAL_TOKENS, routers[0].shape[-1], like.device),)
        with torch.no_grad(), self._without_dropout(), replaced_call(self._linear, lambda _: logits.clone()):
            if self._is_wrapped:
                self._check_labels(like)
            result = self._forward(_trial_hidden(like), routers, labels=labels.clone())
        expected = nn.functional.cross_entropy(result.logits[0, :-1].float(), labels[0, 1:])
        router_loss = None
        if routers and isinstance(result.get("aux_loss"), Tensor):
            router_loss = RouterLoss.of(self._model)
            aux_loss = router_loss.share(routers, None, None)
            if not _is_close(result.aux_loss, aux_loss):
                self._refuse("balances its experts with a loss of its own")
            expected = expected + router_loss.coefficient * aux_loss
        if not _is_close(result.loss, expected):
            self._refuse("has a loss that is not the cross-entropy of its logits")
        return router_loss

    def _check_labels(self, like: Tensor) -> None:
        """Refuse a wrapper that changes this call's labels, which a trial on other labels could miss."""
        arguments = self._call.arguments
        name = "shift_labels" if "shift_labels" in self._call.labels else "labels"
        labels = arguments[name]

        def loss_function(logits: Tensor, labels: Tensor, *_: Any, **kwargs: Any) -> NoReturn:
            raise EarlyExit(kwargs.get(name, labels))

        # A model that computes its loss without `loss_function` fails on the shapes, and shows nothing.
        with internals.own_loss(self._model, loss_function), suppress(IndexError, RuntimeError, ValueError):
            try:
                self._forward(_trial_hidden(like), **arguments | {name: labels.clone()})
            except EarlyExit as early:
                labels = early.args[0]
        if labels is None or not torch.equal(labels.to(like.device), arguments[name].to(like.device)):
            self._refuse("has a wrapped forward that changes the labels")

    def _trial_logits(self, like: Tensor) -> Tensor:
        return 100 * _waves(_TRIAL_TOKENS, self._linear.out_features, like.device)[None]

    def _without_dropout(self) -> AbstractContextManager[None]:
        """A trial must draw no random numbers."""
        return evaluating([self._model, *self._modules])

    def _refuse(self, fault: str) -> NoReturn:
        raise ValueError(
            f"{type(self._model).__name__} {fault}, so it needs the whole logits. "
            "Use hf.enable(model, tiled_loss=False), and take the loss or the logits from the model."
        )


def _trial_hidden(like: Tensor) -> Tensor:
    return _waves(_TRIAL_TOKENS, like.shape[-1], like.device).to(like.dtype)


def _waves(rows: int, columns: int, device: torch.device) -> Tensor:
    """Numbers between -1 and 1 that are the same on every rank, and take no random state."""
    return torch.arange(rows * columns, dtype=torch.float32, device=device).sin().view(rows, columns)


def _is_close(got: Any, expected: Tensor) -> bool:
    same_shape = isinstance(got, Tensor) and got.shape == expected.shape
    return same_shape and torch.allclose(got.to(expected), expected, rtol=1e-5, atol=1e-6)
