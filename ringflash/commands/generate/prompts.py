"""The prompts of `ringflash generate`: reading them, and batching them within the memory that is free."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from ringflash.base import textfiles
from ringflash.commands.out_of_memory import is_out_of_memory

MAX_CHARACTERS = 1 << 27  # of one prompt

Item = TypeVar("Item")
Result = TypeVar("Result")


class Prompt(NamedTuple):
    where: str  # for errors
    text: str


def read_prompt(path: str, encoding: str | None = None) -> Prompt:
    return Prompt(path, textfiles.read_text(path, MAX_CHARACTERS, encoding))


def read_prompts(path: str, encoding: str | None = None) -> list[Prompt]:
    """JSON Lines: each line is a string, or an object with a string under "prompt"."""
    prompts = []
    for number, line in textfiles.json_lines(path, MAX_CHARACTERS, encoding):
        where = f"{path}, line {number}"
        record = textfiles.parse_json(line, where)
        text = record.get("prompt") if isinstance(record, dict) else record
        if not isinstance(text, str):
            raise ValueError(f'{where}: no prompt. A line should look like {{"prompt": "Once upon a time"}}.')
        prompts.append(Prompt(where, text))
    if not prompts:
        raise ValueError(f"{path} holds no prompts.")
    return prompts


class Batcher(Generic[Item, Result]):
    """Runs items in batches. After a batch that runs out of memory, the rest are a fifth smaller."""

    def __init__(self, run: Callable[[Sequence[Item]], list[Result]], size: int) -> None:
        self._run, self._size = run, size

    def results(self, items: Sequence[Item]) -> Iterator[Result | None]:
        """Each item's result, in order, or None for one that does not fit even by itself."""
        while items:
            batch = items[: self._size]
            results = self._attempt(batch)
            if results is None and len(batch) > 1:
                self._size = len(batch) * 4 // 5
                print(f"{len(batch)} prompts ran out of memory. Going on with {self._size}.", file=sys.stderr)
            else:
                yield from [None] if results is None else results
                items = items[len(batch) :]

    def _attempt(self, batch: Sequence[Item]) -> list[Result] | None:
        try:
            return self._run(batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        gc.collect()  # Inside the handler, the traceback still holds the batch's tensors.
        torch.cuda.empty_cache()
        return None
