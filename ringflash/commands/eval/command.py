"""One run of `ringflash eval`, from its options to its report."""

import dataclasses
import gc
import logging
from itertools import product
from typing import NamedTuple

from ringflash.commands.data.documents import Document
from ringflash.commands.data.packing import collate
from ringflash.commands.eval import documents, plot, retrieval
from ringflash.commands.eval.options import Options
from ringflash.commands.eval.report import Report, Result
from ringflash.commands.loading import Pretrained
from ringflash.commands.out_of_memory import explaining_memory
from ringflash.commands.train import context, messages
from ringflash.commands.train.evaluation import loss_by_position
from ringflash.distributed import job
from ringflash.integrations.hf import families
from ringflash.integrations.hf.configs import context_of
from ringflash.ring import Ring

log = logging.getLogger(__name__)


class _Candidate(NamedTuple):
    """A model to measure. Its result is filled in as it is measured."""

    pretrained: Pretrained
    prompts: retrieval.Prompts | None
    result: Result


def main(options: Options) -> None:
    """The weights load last, so that a mistake shows at once. Results before a failure are still reported."""
    assert options.tokens
    ring = Ring(head_parallel=options.head_parallel, timeout=options.timeout)
    with messages.shown():
        first, *others = (_candidate(name, options, options.tokens) for name in dict.fromkeys(options.model))
        scaled = (
            [_candidate(options.model[0], options, options.tokens, scaled=True)]
            if options.rope_scaling
            else []
        )
        candidates, texts = [first, *scaled, *others], []
        if "loss" in options.tasks:
            log.info("Reading the data.")
            texts = documents.longest(options, [x.pretrained for x in (first, *others)], options.tokens)
        try:
            for candidate in candidates:
                with explaining_memory(
                    f"rank {ring.rank} ran out of memory. Use more --ranks or fewer --tokens."
                ):
                    _measure(candidate, texts, options, ring)
                gc.collect()  # An enabled model refers to itself, and must go before the next one comes.
        finally:
            results = [x.result for x in candidates if x.result.ranges or x.result.cells]
            if job.rank() == 0 and results:
                _publish(Report(results), options)


def _candidate(name: str, options: Options, tokens: int, scaled: bool = False) -> _Candidate:
    pretrained, prompts = Pretrained(name, options.trust_remote_code), None
    if scaled and options.rope_scaling:
        context.extend(pretrained.config, tokens, options.rope_scaling)
        name += " + " + ", ".join(f"{key} {value}" for key, value in options.rope_scaling.items())
    families.check_position(pretrained.config, tokens - 1)
    if "retrieval" in options.tasks:
        prompts = retrieval.Prompts(pretrained.tokenizer(), options.seed)
        prompts.make(options.retrieval_lengths()[0], depth=0, trial=0)
    return _Candidate(pretrained, prompts, Result(name, context_of(pretrained.config)))


def _measure(candidate: _Candidate, texts: list[Document], options: Options, ring: Ring) -> None:
    pretrained, prompts, result = candidate
    log.info("Loading %s.", result.model)
    model = pretrained.enabled_on(ring.device, options.dtype, options.allow_untested)
    job.wait_for_all()  # Some nodes may have had the tokens or the weights in their caches, and others not.
    if texts:
        result.ranges = loss_by_position(model, (collate([[x]]) for x in texts), ring)
    if prompts:
        for length, depth in product(options.retrieval_lengths(), sorted(set(options.depths))):
            x = retrieval.measure(model, prompts, ring, length, depth, options.trials)
            result.cells.append(x)
            log.info("%s tokens, depth %g: found in %d of %d.", f"{length:,}", depth, x.found, x.trials)


def _publish(report: Report, options: Options) -> None:
    report.show()
    if options.json:
        report.write_json(options.json)
    if options.plot:
        plot.draw(report, options.plot)
    if options.wandb_project:
        report.log_to_wandb(options.wandb_project, dataclasses.asdict(options))
