"""The inputs of a projection: the machines, and how the job is laid out on them."""

from typing import Literal, NamedTuple

Engine = Literal["DDP", "FSDP2", "ZeRO 1", "ZeRO 2", "ZeRO 3"]

NODE_CHANNELS = 32  # NCCL's channels to each peer, in a communicator that stays within one node


class Machines(NamedTuple):
    """Rates are per second, for one GPU."""

    gpus: int
    per_node: int
    node_bytes: float  # sent to a GPU of the same node, on `NODE_CHANNELS`
    network_bytes: float
    network_channels: int  # to each peer, also of the same node, in a communicator that spans nodes
    forward_flops: float
    backward_flops: float
    dense_flops: float
    recurrent_flops: float

    def channels(self, ranks: int) -> int:
        """NCCL's channels to each peer, in a communicator of `ranks` consecutive ranks."""
        within_a_node = self.per_node % ranks == 0 or self.gpus <= self.per_node
        return NODE_CHANNELS if within_a_node else self.network_channels


class Job(NamedTuple):
    """Training in bfloat16, with every layer recomputed. Each micro-batch is one sequence."""

    ring_size: int
    head_parallel: int
    strategy: str
    micro_batches: int  # of each ring, in a step
    engine: Engine
    zero_buffers: (
        float  # the bytes of ZeRO's bucket of gradients, and of the weights that stage 3 has gathered
    )
    tiled_mlp: bool
    offload: bool
    packed: bool  # whether sequences are of several documents, so that each has a plan of its own
    sampled_backward: bool
