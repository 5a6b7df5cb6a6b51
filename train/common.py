"""What the programs for a Transformers model share: their arguments, and a text cut into samples."""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer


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
