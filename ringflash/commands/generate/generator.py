"""Continuing prompts with a Transformers model, on one rank or over a ring."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ringflash import Ring
from ringflash.commands.generate.prompts import Prompt
from ringflash.commands.loading import Pretrained, end_tokens
from ringflash.commands.out_of_memory import explaining_memory
from ringflash.integrations.hf import families
from ringflash.monitor.generation import Stopwatch


def too_long(where: str, ids: list[int]) -> str:
    return f"{where}: {len(ids):,} tokens do not fit in memory. Use more --ranks or a shorter prompt."


@dataclass
class Generator:
    """A model and its tokenizer, on this rank. The weights wait for `load`, so prompts are checked first."""

    model: str
    ring: Ring
    max_new_tokens: int
    temperature: float | None
    chat: bool
    trust_remote_code: bool

    def __post_init__(self) -> None:
        self.rates = _Rates()
        transformers.logging.disable_progress_bar()
        self._pretrained = Pretrained(self.model, self.trust_remote_code)
        self._tokenizer = self._pretrained.tokenizer()
        if self.chat and not self._tokenizer.chat_template:
            raise ValueError(f"{self.model} has no chat template. Leave out --chat.")

    def load(self, dtype: str | None, allow_untested: bool) -> None:
        self._model = self._pretrained.enabled_on(self.ring.device, dtype, allow_untested)
        self._ends = end_tokens(self._model.generation_config.eos_token_id)

    def encode(self, prompt: Prompt) -> list[int]:
        text, chat = prompt.text, self.chat
        if text.encode(errors="replace").decode() != text:
            raise ValueError(f"{prompt.where}: the prompt is not valid Unicode.")
        if chat:
            messages = [{"role": "user", "content": text}]
            text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids = self._tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
        if not (ids and prompt.text):
            raise ValueError(f"{prompt.where}: the prompt is empty.")
        limit = families.position_limit(self._pretrained.config)
        if len(ids) + self.max_new_tokens > limit:
            raise ValueError(
                f"{prompt.where}: {len(ids):,} tokens and {self.max_new_tokens:,} new ones exceed "
                f"the model's {limit:,} positions. Shorten the prompt, or lower --max-new-tokens."
            )
        return ids

    def alone(self, prompts: Sequence[list[int]]) -> list[str]:
        """Continue a batch on this rank."""
        return self._generate(prompts, ring=None, stream=False)

    def together(self, ids: list[int], where: str, stream: bool = False) -> str:
        """Continue one prompt with the whole ring."""
        with explaining_memory(too_long(where, ids)):
            return self._generate([ids], self.ring if self.ring.size > 1 else None, stream)[0]

    def _generate(self, prompts: Sequence[list[int]], ring: Ring | None, stream: bool) -> list[str]:
        width, timings = max(map(len, prompts)), dict[str, float]()
        ids = torch.tensor([[row[0]] * (width - len(row)) + row for row in prompts])
        real = torch.arange(width, 0, -1) <= torch.tensor([len(row) for row in prompts])[:, None]
        streamers = [Stopwatch(timings.update)]
        if stream:
            streamers.append(transformers.TextStreamer(self._tokenizer, skip_prompt=True, **_DECODING))
        rows = self._model.generate(
            ids.to(self.ring.device),
            attention_mask=real.long().to(self.ring.device),
            streamer=_Streamers(streamers),
            ring=ring,
            **self._settings(on_gpu_alone=ring is None and self.ring.device.type == "cuda"),
        )
        answers = [self._until_the_end(row) for row in rows[:, width:].tolist()]
        self.rates.add(timings, prompts, answers)
        return self._tokenizer.batch_decode(answers, **_DECODING)

    def _settings(self, on_gpu_alone: bool) -> dict[str, Any]:
        temperature = self.temperature
        return {
            "max_new_tokens": self.max_new_tokens,
            "max_length": None,
            "num_beams": 1,
            "use_cache": True,
            "cache_implementation": "static" if on_gpu_alone else None,  # It lets steps replay a CUDA graph.
            "pad_token_id": next(iter(self._ends), 0),
            "do_sample": bool(temperature),
            **({"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}),
        }

    def _until_the_end(self, row: list[int]) -> list[int]:
        return row[: min((row.index(end) + 1 for end in self._ends if end in row), default=len(row))]


_DECODING = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


class _Streamers(list[Any]):
    def put(self, tokens: torch.Tensor) -> None:
        for streamer in self:
            streamer.put(tokens)

    def end(self) -> None:
        for streamer in self:
            streamer.end()


class _Rates:
    """This rank's tokens and seconds so far, without padding."""

    def __init__(self) -> None:
        self._tokens, self._seconds = {"prefill": 0, "decode": 0}, {"prefill": 0.0, "decode": 0.0}

    def add(self, timings: dict[str, float], prompts: Sequence[list[int]], answers: list[list[int]]) -> None:
        self._tokens["prefill"] += sum(map(len, prompts))
        self._seconds["prefill"] += timings["first_token_seconds"]
        if rate := timings.get("decode_tokens_per_second"):
            self._tokens["decode"] += sum(map(len, answers)) - len(answers)
            self._seconds["decode"] += (timings["new_tokens"] - len(answers)) / rate

    def __str__(self) -> str:
        return "; ".join(map(self._rate, self._tokens))

    def _rate(self, phase: str) -> str:
        tokens, seconds = self._tokens[phase], self._seconds[phase]
        return f"{phase}: {tokens:,} tokens" + (f" at {tokens / seconds:,.1f} tokens/s" if seconds else "")
