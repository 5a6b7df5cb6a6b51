"""What each metric means, and how a training step's row is computed from the ranks' numbers."""

import math
from statistics import fmean
from typing import Any, NamedTuple

from ringflash.monitor.gpu import SENSORS

Row = dict[str, Any]  # Values by name, or None if not finite. "ranks" holds the per-rank values.
Columns = dict[str, list[float]]

JOB_METRICS = {
    "step": "The last finished step, counted from 1.",
    "loss": "The mean of the ranks' losses.",
    "aux_loss": "The experts' balancing loss, without its coefficient.",
    "epochs": "The tokens trained on so far, over those of the data.",
    "grad_norm": "The gradient's norm before clipping.",
    "lr": "The learning rate.",
    "nonfinite": "1 if the step's loss or gradient was not finite.",
    "tokens": "The step's real tokens, counted once.",
    "step_seconds": "The step's time, without evaluation and saving.",
    "tokens_per_second": "The real tokens that the whole job trains on in a second.",
    "tflops": "The model's TFLOP/s on each device, without recomputation, masked pairs and skipped tiles.",
    "mfu": "The model's FLOP/s as a fraction of the GPU's peak.",
    "attention_tflops": "A rank's TFLOP/s while in attention, on the unmasked pairs that it computed.",
    "tiles_kept": "The share of attention's backward pass that was computed, with sampled_backward.",
    "attention_seconds": "The ranks' mean time in attention, its waits included.",
    "wait_seconds": "The ranks' mean time waiting for transfers.",
    "work_imbalance": "The busiest rank's unmasked pairs over the mean.",
    "slowest_rank": "The rank with the most busy_seconds.",
    "straggle": "The slowest rank's busy_seconds over the mean of the other ranks'.",
    "peak_memory_bytes": "The most memory that any rank has held so far.",
    "gpu_utilization": "The fraction of time in which a kernel ran.",
    "gpu_memory_traffic": "The fraction of time in which GPU memory was read or written.",
    "gpu_power_watts": "A GPU's power draw.",
    "gpu_temperature_celsius": "A GPU's temperature.",
    "attention_recomputed": "The attention results that were not finite and were recomputed, so far.",
    "eval_loss": "The loss on held-out data.",
    "eval_perplexity": "The exponential of eval_loss.",
    "prompt_tokens": "The last prompt's length, summed over the batch.",
    "new_tokens": "The tokens generated for the last prompt.",
    "first_token_seconds": "The time to the first generated token.",
    "prefill_tokens_per_second": "The prompt's tokens over first_token_seconds.",
    "decode_tokens_per_second": "The rate of the generated tokens after the first.",
    "token_seconds_median": "The median time from one token to the next.",
    "token_seconds_p99": "The 99th percentile of the time from one token to the next.",
}
RANK_METRICS = {
    "pairs": "Unmasked query-key pairs computed in forward, over all heads and layers.",
    "attention_seconds": "Time in attention, its waits included.",
    "wait_seconds": "Time waiting for transfers.",
    "busy_seconds": "Time from the step's start to its last attention pass, without the waits.",
    "peak_memory_bytes": "The most memory held so far.",
    **{name: JOB_METRICS[name] for name in SENSORS},
}


class Scale(NamedTuple):
    """The constants that turn the ranks' counts into the job's rates."""

    ranks_per_sample: int  # a ring's ranks, times those of tensor and pipeline parallelism
    devices: int
    flops_per_token: float | None
    peak_flops: float | None


def step_row(step: int, ranks: Columns, scale: Scale, given: Row) -> Row:
    """Compute a step's metrics from each rank's numbers, and from `given`, which is the same on all."""
    tokens, seconds = round(sum(ranks["tokens"]) / scale.ranks_per_sample), max(ranks["seconds"])
    row = {"step": step, "loss": sum(ranks["loss"]) / len(ranks["loss"]), **given}
    row["nonfinite"] = int(not math.isfinite(row["loss"] + row.get("grad_norm", 0.0)))
    row |= {"tokens": tokens, "step_seconds": seconds, "tokens_per_second": tokens / seconds}
    if scale.flops_per_token is not None:
        rate = (tokens * scale.flops_per_token + sum(ranks["model_flops"])) / seconds / scale.devices
        row |= {"tflops": rate / 1e12, **({"mfu": rate / scale.peak_flops} if scale.peak_flops else {})}
    if sum(ranks["pairs"]):
        row |= _attention(ranks)
    if sum(ranks["sampled_flops"]):
        row["tiles_kept"] = 1 - sum(ranks["skipped_flops"]) / sum(ranks["sampled_flops"])
    row["peak_memory_bytes"] = int(max(ranks["peak_memory_bytes"]))
    measured = {name: ranks[name] for name in RANK_METRICS if all(map(math.isfinite, ranks[name]))}
    row |= {name: fmean(measured[name]) for name in SENSORS if name in measured}
    if "attention_recomputed" in ranks:
        row["attention_recomputed"] = int(sum(ranks["attention_recomputed"]))
    return finite(row) | {"ranks": measured}


def finite(row: Row) -> Row:
    """Replace infinities and NaN by None, since JSON cannot hold them."""
    return {name: value if math.isfinite(value) else None for name, value in row.items()}


def _attention(ranks: Columns) -> Row:
    busy = ranks["busy_seconds"]
    slowest = busy.index(max(busy))
    others = fmean(busy[:slowest] + busy[slowest + 1 :] or busy)
    return {
        "attention_tflops": sum(ranks["attention_flops"]) / sum(ranks["attention_seconds"]) / 1e12,
        "attention_seconds": fmean(ranks["attention_seconds"]),
        "wait_seconds": fmean(ranks["wait_seconds"]),
        "work_imbalance": max(ranks["pairs"]) / fmean(ranks["pairs"]),
        "slowest_rank": slowest,
        "straggle": busy[slowest] / others if others else math.inf,
    }
