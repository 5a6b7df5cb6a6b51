"""Multi-turn GRPO with a tool. The model searches a document over several turns, and then answers.

Each record holds a `prompt`, which is a chat, a `document` and an `answer`. The model's chat template must
support tools.

torchrun --nproc-per-node 8 train/trl_agent.py MODEL RECORDS.jsonl
"""

import torch
from common import trl_arguments, trl_settings
from datasets import Dataset

import ringflash
from ringflash.integrations.trl import GRPOConfig, GRPOTrainer


class Reader:
    """One completion's environment. TRL offers its other public methods to the model as tools."""

    def reset(self, document: str, **_: object) -> None:
        self.lines = document.splitlines()

    def search(self, word: str) -> str:
        """Find the lines of the document that contain a word.

        Args:
            word: The word to look for.
        """
        return "\n".join(line for line in self.lines if word.lower() in line.lower()) or "Nothing."


def correct(completions: list, answer: list, **_: object) -> list[float]:
    """The answer must stand in the model's last message. A tool's result does not count."""
    texts = [chat[-1]["content"] if chat[-1]["role"] == "assistant" else "" for chat in completions]
    return [float(str(wanted) in text) for wanted, text in zip(answer, texts, strict=True)]


args = trl_arguments(__doc__, lr=1e-6, tokens=8192, of="completion, with all its turns").parse_args()
ring = ringflash.Ring(size=args.ring_size)
config = GRPOConfig(
    **trl_settings(args, ring),
    num_generations=8,
    per_device_train_batch_size=8,
    max_completion_length=args.tokens,
    max_tool_calling_iterations=8,
)
trainer = GRPOTrainer(
    args.model,
    correct,
    config,
    Dataset.from_json(args.records),
    environment_factory=Reader,
    ring=ring,
    spread_by="completion",  # No completion's tools or reward depend on another's, so all ranks run them.
)
trainer.train()
trainer.save_model()
torch.distributed.destroy_process_group()
