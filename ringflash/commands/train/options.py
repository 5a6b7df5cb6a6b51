"""The options of `ringflash train`: its flags, and the keys of a recipe."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch

from ringflash.base.checks import checked_tolerance
from ringflash.commands.limits import Checked, Count, Limits, Natural, NonNegative, Positive, Seed, Tokens
from ringflash.kernels.contract import BackendName

Fraction = Annotated[float, Limits(at_least=0, less_than=1)]

_NAMES = ("model", "tokenizer", "chat_template", "data", "exclude", "eval_data", "deepspeed", "out", "cache")


@dataclass(frozen=True)
class Options(Checked):
    """An option that is None is filled in by `settings.resolve`, or is off."""

    model: str | None = None
    """A Transformers model's name or folder. Default: a small Llama with random weights."""
    model_config: dict[str, Any] | None = None
    """Changes to the model's configuration, such as {num_hidden_layers: 2}."""
    rope_scaling: dict[str, Any] | None = None
    """Changes to RoPE that extend the context, such as {rope_type: yarn} or {rope_theta: 5e6}."""
    tokenizer: str | None = None
    """A tokenizer's name or folder, or "bytes", with the weights' vocabulary. Default: the model's."""
    chat_template: str | None = None
    """A Jinja file, or a model whose chat template to use with this model's tokens. Default: the model's."""
    trust_remote_code: bool = False
    """Run code that comes with the model or the tokenizer."""
    allow_untested: bool = False
    """Accept a model family that ringflash has not been tested on."""

    lora_rank: Count | None = None
    """Freeze the model, and train LoRA adapters of this rank. Default: train all weights."""
    lora_alpha: Positive | None = None
    """An adapter's output is scaled by this over the rank. Default: twice the rank."""
    lora_targets: tuple[str, ...] | None = None
    """The linear layers to adapt, such as q_proj v_proj. Default: those in the decoder's layers."""
    lora_merge: bool = False
    """Besides the adapter, export the model with the adapter merged into it."""

    data: tuple[str, ...] = ()
    """Files, folders, or Hub datasets as OWNER/NAME[@REVISION][:SUBSET]. Default: Python's own source."""
    exclude: tuple[str, ...] = ()
    """Files and folders to leave out of each folder of data, as globs in .gitignore's syntax."""
    join: bool = False
    """Make each folder of data one document, with each file after its relative path."""
    split: tuple[str, ...] = ()
    """The split to train on, or all: one for all of --data or one for each. auto is the default: train."""
    text_column: tuple[str, ...] = ()
    """The field that holds the document: one for all of --data or one for each. Default: auto."""
    data_format: Literal["text", "json", "csv", "tsv", "parquet", "arrow"] | None = None
    """The format of all files. Default: each file's, by its name or its start."""
    encoding: tuple[str, ...] = ()
    """The files' encoding, such as cp1252: one for all of --data or one for each. Default: UTF-8."""
    data_weights: tuple[Positive, ...] = ()
    """Mix the entries of --data in these proportions of tokens. Default: as much of each as there is."""
    ignore_fields: tuple[str, ...] = ()
    """Fields of the records to leave unread, such as a mask that is not about the loss."""
    skip_bad_records: bool = False
    """Count and pass over the records that cannot be used, instead of stopping at the first."""
    allow_template_drops: bool = False
    """Train on a chat without the reasoning, tools or text beside a call that its template cannot write."""
    held_out: Fraction | None = None
    """The fraction of the documents to keep for evaluation. Default: 0, or 0.01 without --data."""
    eval_data: tuple[str, ...] = ()
    """Files, folders or Hub datasets to evaluate on, in place of --held-out."""
    eval_split: str | None = None
    """The split of --eval-data. Default: validation, or else test."""
    eval_every: Count | None = None
    """Steps between evaluations. Default: only before the first step and after the last."""
    eval_sequences: Count = 8
    """The most sequences that an evaluation reads."""
    cache: str | None = None
    """The folder for tokenised data. Default: ~/.cache/ringflash/data."""

    tokens: Tokens | None = None
    """The context length. Default: 32768 on GPUs and 1024 on CPU, or the model's if that is less."""
    batch: Count | None = None
    """Sequences in each step, over the whole job. Default: 1."""
    steps: Count | None = None
    """The last step. Default: 200."""
    epochs: Positive | None = None
    """Passes over the data, in place of --steps."""
    lr: NonNegative | None = None
    """The peak learning rate. Default: 2e-5, 2e-4 for LoRA, or 1e-3 for random weights."""
    warmup: Natural | None = None
    """Steps over which the learning rate rises to its peak. Default: 10."""
    schedule: Literal["constant", "cosine", "linear"] | None = None
    """The learning rate after the warm-up. Default: constant; the others fall to a tenth."""
    betas: tuple[Fraction, Fraction] | None = None
    """AdamW's two decay rates. Default: 0.9 0.95."""
    weight_decay: NonNegative | None = None
    """AdamW's weight decay, on matrices alone. Default: 0."""
    clip: NonNegative | None = None
    """The largest gradient norm; 0 for no limit. Default: 1."""
    router_loss: NonNegative | None = None
    """The weight of the loss that balances a model's experts. Default: the model's own, or 0 for LoRA."""
    seed: Seed | None = None
    """Fixes the data's order, random weights and dropout. Default: 0."""
    dtype: Literal["bfloat16", "float32"] | None = None
    """What the model computes in; updates are always fp32. Default: bfloat16 on GPUs alone."""

    ranks: Count = field(default_factory=lambda: torch.cuda.device_count() or 2)
    """Processes to start on this machine. Default: one a GPU, or 2 on CPU."""
    ring_size: Count | None = None
    """Ranks that share a sequence. Default: all."""
    head_parallel: Count | None = None
    """Ranks of a ring that split the heads among them. Default: 1."""
    timeout: Annotated[float, Limits(at_least=1)] | None = None
    """Seconds that a rank waits for another. Default: 600."""
    engine: Literal["deepspeed", "fsdp", "ddp"] = "deepspeed"
    """What averages the gradients and holds the optimizer's state."""
    deepspeed: str | None = None
    """A DeepSpeed configuration file. Default: ZeRO stage 2."""
    backend: BackendName | None = None
    """The attention kernels. Default: the fastest that fit."""
    precision: Literal["fp8"] | None = None
    """Run attention's forward pass in FP8, on an H100 or H200."""
    sampled_backward: bool | float = False
    """Compute a weighted sample of attention's backward pass, with about this relative error. Alone, the flag
    means 0.02. The loss stays exact, and the gradient unbiased."""

    checkpointing: bool | Literal["auto"] = "auto"
    """Recompute layers in backward, all but their attention: every one, none (--no-checkpointing), or with
    auto those that do not fit on the GPU. auto adds --tiled-mlp and --offload if it must."""
    offload: bool = False
    """Keep what --checkpointing saves in host memory."""
    tiled_mlp: bool = False
    """Compute each MLP in tiles of tokens."""
    tiled_loss: bool = True
    """Compute the loss in tiles of tokens, never holding all logits."""

    out: str | None = None
    """The run's folder. Default: runs/1, then runs/2 and so on."""
    save_every: Count | None = None
    """Steps between checkpoints. Default: every 15 minutes. The last step is always saved."""
    keep: Count = 2
    """How many checkpoints to keep."""
    resume: bool = False
    """Go on from the folder's last checkpoint, or from step 1 if it has none."""
    accept_changed_data: bool = False
    """Resume on the data as it reads now, even if its tokens are not those that the run began with."""
    cached_data: bool = False
    """Resume on the cached tokens that the run began with, without reading --data."""

    wandb_project: str | None = None
    """Log to this W&B project. Default: offline, into the run's folder."""
    prometheus: str | None = None
    """Serve metrics at PORT on 127.0.0.1, or at HOST:PORT."""
    profile: bool = False
    """Write each rank's trace of the third step into the run's folder."""
    check_attention: bool = False
    """Check every attention result, and recompute in fp32 one that is not finite."""
    max_skips: Count = 5
    """Stop after this many steps in a row whose loss or gradient is not finite."""
    watchdog: NonNegative = 10.0
    """End the job if attention takes 5 s plus this many times its predicted time; 0 for never."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.betas is not None and len(self.betas) != 2:
            raise ValueError(f"betas is {list(self.betas)}, and must be two numbers.")
        self._check_data()
        checked_tolerance(self.sampled_backward)
        if self.deepspeed and self.engine != "deepspeed":
            raise ValueError(f"--deepspeed configures DeepSpeed, but the engine is {self.engine}. Drop one.")
        if self.offload and not self.checkpointing:
            raise ValueError("--offload moves what --checkpointing saves. Leave that on.")
        if self.lora_rank is None and (self.lora_alpha is not None or self.lora_targets or self.lora_merge):
            raise ValueError("--lora-alpha, --lora-targets and --lora-merge need --lora-rank.")
        if self.held_out and self.eval_data:
            raise ValueError("--held-out and --eval-data both choose what to evaluate on. Drop one.")
        for name in _NAMES:
            value = getattr(self, name)
            if value == "" or (isinstance(value, tuple) and "" in value):
                raise ValueError(f"{name} is an empty name. Is a shell variable unset?")

    def _check_data(self) -> None:
        for name in ("split", "text_column", "encoding", "data_weights"):
            is_one_for_all = name != "data_weights" and bool(self.data or self.eval_data)
            count = len(getattr(self, name))
            if count not in (0, len(self.data), int(is_one_for_all)):
                raise ValueError(
                    f"{name} has {count} value(s), for {len(self.data)} in --data. Give one each."
                )
        if self.epochs and self.steps:
            raise ValueError(
                "--epochs and --steps both set the run's length. Drop one, also from the recipe."
            )
        if (self.exclude or self.join) and not (self.data or self.eval_data):
            raise ValueError("--exclude and --join apply to the folders in --data. Pass that too.")
        if self.eval_split and not self.eval_data:
            raise ValueError("--eval-split chooses from --eval-data. Pass both.")
