"""What the programs share: their arguments, and a text cut into samples."""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

import ringflash


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Transformers model's name or folder")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--tokens", type=int, default=32768, help="the length of a sample")
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--out", default="runs/tuned", help="where the result goes")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher adds it.
    return parser


def samples(args: argparse.Namespace, least: int) -> list[dict[str, torch.Tensor]]:
    """The text as samples of `args.tokens` tokens. There must be `least`, which make one step."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = torch.tensor(tokenizer(args.text.read_text("utf-8-sig"), verbose=False)["input_ids"])
    if len(ids) < least * args.tokens:
        raise SystemExit(f"{args.text} has {len(ids):,} tokens, but a step takes {least * args.tokens:,}.")
    return [{"input_ids": row} for row in ids.unfold(0, args.tokens, args.tokens)]


def report(step: int, loss: torch.Tensor) -> None:
    """Print the mean of the ranks' losses, which is the loss per token."""
    total = loss.detach().clone()
    torch.distributed.all_reduce(total)
    if torch.distributed.get_rank() == 0:
        print(f"step {step}: loss {total / torch.distributed.get_world_size():.4f}", flush=True)


def trl_arguments(
    description: str | None, lr: float, tokens: int = 32768, of: str = "row"
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Transformers model's name or folder")
    parser.add_argument("records", help="a JSON Lines file in TRL's format")
    parser.add_argument("--tokens", type=int, default=tokens, help=f"the greatest length of a {of}")
    parser.add_argument("--lr", type=float, default=lr)
    parser.add_argument("--ring-size", type=int, help="the ranks that share a batch; by default all")
    parser.add_argument("--out", default="runs/tuned", help="where the result goes")
    return parser


def trl_settings(args: argparse.Namespace, ring: ringflash.Ring) -> dict[str, object]:
    """One pass over the records, in bfloat16 on GPUs and in float32 on CPUs."""
    on_gpu = ring.device.type == "cuda"
    settings = {"output_dir": args.out, "learning_rate": args.lr, "num_train_epochs": 1, "logging_steps": 1}
    return settings | {"bf16": on_gpu, "use_cpu": not on_gpu}
