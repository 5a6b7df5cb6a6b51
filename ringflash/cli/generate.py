"""`ringflash generate`: continue one long prompt over a ring, or many prompts in batches."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, Literal

import torch
import transformers

from ringflash import Ring
from ringflash.cli.prompts import Batcher, Prompt, read_prompt, read_prompts
from ringflash.distributed.signatures import MessageTag
from ringflash.integrations import hf
from ringflash.integrations.hf import families
from ringflash.integrations.hf.configs import load_config
from ringflash.monitor.generation import Stopwatch
from ringflash.monitor.gpu import is_out_of_memory

_PATIENCE = 3600  # seconds that a rank waits for another's batch


@dataclass(frozen=True)
class Options:
    model: str
    """A Transformers model's name or folder."""
    prompt: str | None = None
    """The text to continue."""
    prompt_file: str | None = None
    """A file whose whole text is the prompt."""
    prompts: str | None = None
    """A JSON Lines file with a "prompt" in each line. The output has a line for each, in order."""
    max_new_tokens: int = 256
    """The most tokens to add to a prompt."""
    temperature: float | None = None
    """Sample at this temperature. Without it, take the likeliest token."""
    seed: int | None = None
    """Makes sampling repeatable."""
    chat: bool = False
    """Send the prompt as a user's message, through the model's chat template."""
    batch: int = 16
    """How many of --prompts a rank runs at once. It shrinks when memory runs out."""
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    """By default the model's own on a GPU, and float32 on a CPU."""
    allow_untested: bool = False
    """Accept a model that is not known to be exact."""
    ranks: int | None = None
    """Start this many local processes, which share a prompt and its cache."""

    def __post_init__(self) -> None:
        if [self.prompt, self.prompt_file, self.prompts].count(None) != 2:
            raise ValueError("generate needs exactly one of --prompt, --prompt-file and --prompts.")
        for name in ("max_new_tokens", "batch"):
            if getattr(self, name) < 1:
                raise ValueError(
                    f"--{name.replace('_', '-')} is {getattr(self, name)}, and must be at least 1."
                )
        if not 0 <= (self.temperature or 0) < math.inf:
            raise ValueError(f"--temperature is {self.temperature}, and must be 0 or more.")
        if not 0 <= (self.seed or 0) < 2**63:
            raise ValueError(f"--seed is {self.seed}, and must be from 0 to 2**63 - 1.")


def main(options: Options) -> None:
    prompts = _prompts(options)
    ring = Ring(timeout=_PATIENCE)
    writer = _Writer(options, ring)
    encoded = [writer.encode(prompt) for prompt in prompts]
    writer.load()
    if options.seed is not None:
        torch.manual_seed(options.seed + ring.rank)
    if options.prompts is None:
        writer.together(encoded[0], prompts[0].where, stream=ring.rank == 0)
    else:
        _continue_all(writer, prompts, encoded)
    if ring.rank == 0:
        print(writer.rates, file=sys.stderr)


def _prompts(options: Options) -> list[Prompt]:
    if options.prompt is not None:
        return [Prompt("--prompt", options.prompt)]
    if options.prompt_file is not None:
        return [read_prompt(options.prompt_file)]
    return read_prompts(str(options.prompts))


def _continue_all(writer: "_Writer", prompts: list[Prompt], encoded: list[list[int]]) -> None:
    """Print a line for every prompt. One that fits nowhere stops none of the others."""
    failed = []
    for prompt, ids, text in zip(prompts, encoded, _dealt(writer, encoded), strict=True):
        if text is None and writer.ring.size > 1:
            text = writer.together(ids, prompt.where)
        if text is None:
            failed.append(_too_long(prompt.where, ids))
        if writer.ring.rank == 0:
            print(json.dumps({"text": text}), flush=True)
    if failed:
        raise MemoryError(" ".join(failed))


def _dealt(writer: "_Writer", encoded: list[list[int]]) -> Iterator[str | None]:
    """Each rank continues prompts of its own, so one that runs out of memory keeps no other waiting."""
    ring, batcher = writer.ring, Batcher(writer.alone, writer.options.batch)
    turn = ring.size * writer.options.batch
    for start in range(0, len(encoded), turn):
        shared = encoded[start : start + turn]
        ours = list(batcher.results(shared[ring.rank :: ring.size]))
        everyones = ring.comm.gather_values(ours, MessageTag.of("finish its prompts"))
        yield from list(chain(*zip_longest(*everyones.values())))[: len(shared)]


def _too_long(where: str, ids: list[int]) -> str:
    return f"{where}: {len(ids):,} tokens do not fit in memory. Use more --ranks or a shorter prompt."


class _Writer:
    """A model and its tokenizer, on this rank."""

    def __init__(self, options: Options, ring: Ring) -> None:
        self.options, self.ring, self.rates = options, ring, _Rates()
        transformers.logging.disable_progress_bar()
        self._config = load_config(options.model)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, trust_remote_code=False)
        if options.chat and not self._tokenizer.chat_template:
            raise ValueError(f"{options.model} has no chat template. Leave out --chat.")

    def load(self) -> None:
        dtype = self.options.dtype or ("auto" if self.ring.device.type == "cuda" else "float32")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self.options.model, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
        try:
            self._model = hf.enable(model, allow_untested=self.options.allow_untested).to(self.ring.device)
        except torch.OutOfMemoryError:
            raise MemoryError(f"the weights of {self.options.model} do not fit on one GPU.") from None

    def encode(self, prompt: Prompt) -> list[int]:
        text, chat = prompt.text, self.options.chat
        if text.encode(errors="replace").decode() != text:
            raise ValueError(f"{prompt.where}: the prompt is not valid Unicode.")
        if chat:
            messages = [{"role": "user", "content": text}]
            text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids = self._tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
        if not (ids and prompt.text):
            raise ValueError(f"{prompt.where}: the prompt is empty.")
        if len(ids) + self.options.max_new_tokens > (limit := families.position_limit(self._config)):
            raise ValueError(
                f"{prompt.where}: {len(ids):,} tokens and {self.options.max_new_tokens:,} new ones exceed "
                f"the model's {limit:,} positions. Shorten the prompt, or lower --max-new-tokens."
            )
        return ids

    def alone(self, prompts: Sequence[list[int]]) -> list[str]:
        """Continue a batch on this rank."""
        return self._generate(prompts, ring=None, stream=False)

    def together(self, ids: list[int], where: str, stream: bool = False) -> str:
        """Continue one prompt with the whole ring."""
        try:
            return self._generate([ids], self.ring if self.ring.size > 1 else None, stream)[0]
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MemoryError(_too_long(where, ids)) from None
            raise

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
        temperature = self.options.temperature
        return {
            "max_new_tokens": self.options.max_new_tokens,
            "max_length": None,
            "num_beams": 1,
            "use_cache": True,
            "cache_implementation": "static" if on_gpu_alone else None,  # It lets steps replay a CUDA graph.
            "pad_token_id": next(iter(self._ends()), 0),
            "do_sample": bool(temperature),
            **({"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}),
        }

    def _ends(self) -> list[int]:
        ends = self._model.generation_config.eos_token_id
        return [ends] if isinstance(ends, int) else list(ends or ())

    def _until_the_end(self, row: list[int]) -> list[int]:
        return row[: min((row.index(end) + 1 for end in self._ends() if end in row), default=len(row))]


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
        self._totals = {"prefill": [0.0, 0.0], "decode": [0.0, 0.0]}

    def add(self, timings: dict[str, float], prompts: Sequence[list[int]], answers: list[list[int]]) -> None:
        self._add("prefill", sum(map(len, prompts)), timings["first_token_seconds"])
        if rate := timings.get("decode_tokens_per_second"):
            self._add(
                "decode", sum(map(len, answers)) - len(answers), (timings["new_tokens"] - len(answers)) / rate
            )

    def _add(self, phase: str, tokens: int, seconds: float) -> None:
        self._totals[phase][0] += tokens
        self._totals[phase][1] += seconds

    def __str__(self) -> str:
        return "; ".join(
            f"{phase}: {tokens:,.0f} tokens" + (f" at {tokens / seconds:,.1f} tokens/s" if seconds else "")
            for phase, (tokens, seconds) in self._totals.items()
        )
