"""The options of `ringflash plan`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from ringflash.base.checks import checked_tolerance
from ringflash.commands.limits import Checked, Limits
from ringflash.commands.outputs import prepare_plot
from ringflash.commands.plan.gpus import Name
from ringflash.commands.plan.job import NODE_CHANNELS

Size = Annotated[int, Limits(at_least=1, at_most=10**9)]
Amount = Annotated[float, Limits(more_than=0, at_most=10**9)]

MOST_GPUS = 2048


@dataclass(frozen=True)
class Options(Checked):
    recipe: str | None = None
    model: str | None = None
    """A model's name or folder, of which only the config is read. Default: the shape of Llama 3 8B."""
    model_config: dict[str, Any] | None = None
    """Changes to the model's configuration, as for train."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    allow_untested: bool = False
    """Accept a model family that ringflash has not been tested on."""
    tokens: Annotated[int, Limits(at_least=2, at_most=1 << 24)] = 262_144
    """The context length."""
    batch: Size | None = None
    """Sequences in each step, over the whole job. Default: one for each ring."""
    lora_rank: Size | None = None
    """Freeze the model, and train LoRA adapters of this rank. Default: train all weights."""
    lora_targets: tuple[str, ...] | None = None
    """The linear layers to adapt, as for train."""
    engine: Literal["deepspeed", "fsdp", "ddp"] | None = None
    """As for train, where deepspeed is ZeRO 2. Default: the recipe's, or else fsdp."""
    deepspeed: str | None = None
    """A DeepSpeed configuration file, for its ZeRO stage and its ring."""
    tiled_mlp: bool = True
    """Compute each MLP in tiles of tokens."""
    offload: bool = False
    """Keep what checkpointing saves in host memory."""
    sampled_backward: bool | float = False
    """Count the memory of a sampled backward pass. The times stay those of the exact pass."""
    median: Size | None = None
    """Pack documents whose lengths are log-normal, with this median. Default: one document."""
    sigma: Amount = 1.3
    """The spread of the lengths' logarithm."""
    window: Size | None = None
    """A sliding window in every attention layer. Default: each layer's own."""
    gpu: Name = "H100"
    """The card, which gives the defaults of the memory, speeds and rates below. 24GB is an RTX 4090."""
    gpus: Annotated[int, Limits(at_least=1, at_most=MOST_GPUS)] = 8
    """How many GPUs the job has."""
    gpus_per_node: Size = 8
    """How many of them share the fast links."""
    gpu_memory: Amount | None = None
    """GiB on each."""
    node_speed: Amount | None = None
    """GB/s from a GPU to another of its node. `ringflash doctor` measures yours."""
    network_speed: Amount | None = None
    """GB/s from a GPU to another node."""
    network_channels: Annotated[int, Limits(at_least=1, at_most=NODE_CHANNELS)] = 4
    """NCCL's channels to each peer in a ring that spans nodes: 1 to 4, where one node gets 32."""
    forward_tflops: Amount | None = None
    """Attention's rate, as from `bench kernels`."""
    backward_tflops: Amount | None = None
    """The same for backward."""
    dense_tflops: Amount | None = None
    """The rate of the weight matrices."""
    recurrent_tflops: Amount | None = None
    """The rate of a hybrid's recurrent kernels. In a ring, they do twice the work."""
    ring_size: Size | None = None
    """Consider only this ring size."""
    head_parallel: Size | None = None
    """Consider only Ulysses groups of this size."""
    strategy: Literal["balanced", "contiguous", "zigzag"] = "balanced"
    """How tokens are partitioned among the ranks."""
    samples: Annotated[int, Limits(at_least=1, at_most=100)] = 3
    """How many sequences of packed documents to average over."""
    plot: str | None = None
    """Draw each ring's memory, and the best one's ranks, into this .png, .svg or .pdf file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.deepspeed and self.engine not in (None, "deepspeed"):
            raise ValueError(f"--deepspeed configures DeepSpeed, but the engine is {self.engine}. Drop one.")
        if self.lora_targets and not self.lora_rank:
            raise ValueError("--lora-targets needs --lora-rank.")
        checked_tolerance(self.sampled_backward)
        prepare_plot(self.plot)

    @staticmethod
    def from_recipe(given: dict[str, Any]) -> dict[str, Any]:
        from ringflash.commands.plan.recipe import planned

        return planned(given)
