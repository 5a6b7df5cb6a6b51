"""A model of one's own on a mesh: HSDP, a ring, and tensor parallelism. It learns the bytes of a file.

torchrun --nproc-per-node 8 train/with_mesh.py TEXT --dp-replicate 2 --cp 2 --tp 2
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy, silu
from torch.utils.data import DataLoader

import ringflash

HEAD_DIM = 64


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Rotary embedding, by each token's position in its document."""
    frequencies = 500_000 ** -(torch.arange(0, HEAD_DIM, 2, device=x.device) / HEAD_DIM)
    angles = positions[:, :, None, None] * frequencies
    a, b = x.float().chunk(2, 3)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], 3).type_as(x)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, positions: Tensor, layout: ringflash.Layout) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (linear(normed).unflatten(2, (-1, HEAD_DIM)) for linear in (self.q, self.k, self.v))
        out = ringflash.attention(rotate(q, positions), rotate(k, positions), v, causal=True, layout=layout)
        x = x + self.o(out.flatten(2))
        return x + self.down(silu(self.up(self.mlp_norm(x))))


class Model(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(256, width), nn.ModuleList(map(Block, [width] * layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, 256, bias=False)

    def forward(self, input_ids: Tensor, positions: Tensor, layout: ringflash.Layout) -> Tensor:
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x, positions, layout)
        return self.head(self.norm(x))


def parallelize(model: Model, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """A ring's ranks see different tokens, so to FSDP they are data-parallel ranks like any others."""
    sizes = mesh["dp_replicate"].size(), mesh["dp_shard"].size() * mesh["cp"].size(), mesh["tp"].size()
    weights = init_device_mesh(mesh.device_type, sizes, mesh_dim_names=("replicate", "shard", "tp"))
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    for block in model.blocks:
        parallelize_module(block, weights["tp"], plan | {"o": RowwiseParallel(), "down": RowwiseParallel()})
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=weights["replicate", "shard"], mp_policy=policy)


def loss_of(model: nn.Module, ring: ringflash.Ring, tokens: Tensor) -> Tensor:
    """This rank's loss. The mean over all ranks is the loss per token."""
    shard = ring.shard({"input_ids": tokens})
    logits = model(shard["input_ids"], shard["position_ids"], shard["layout"])
    total = cross_entropy(logits[0].float(), shard["shift_labels"][0], reduction="sum")
    return total / shard["num_items_in_batch"]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="any file")
    parser.add_argument("--dp-replicate", type=int, default=1, help="copies of the weights")
    parser.add_argument("--dp-shard", type=int, default=1, help="rings that share a copy")
    parser.add_argument("--cp", type=int, default=1, help="ranks that share a sample")
    parser.add_argument("--tp", type=int, default=1, help="ranks that split the heads and the MLP")
    parser.add_argument("--width", type=int, default=512, help=f"a multiple of {HEAD_DIM} times --tp")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=32768, help="the length of a sample")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--out", default="runs/mesh", help="where the weights go")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher adds it.
    args = parser.parse_args()
    if args.width % (HEAD_DIM * max(args.tp, 1)):
        parser.error(f"--width is {args.width}, but must be a multiple of {HEAD_DIM * args.tp}.")
    return args


def main(args: argparse.Namespace) -> None:
    ring = ringflash.Ring(mesh={name: vars(args)[name] for name in ("dp_replicate", "dp_shard", "cp", "tp")})
    text = bytearray(args.text.read_bytes())
    if len(text) < (step_tokens := ring.data_size * args.tokens):
        raise SystemExit(f"{args.text} has {len(text):,} bytes, but a step takes {step_tokens:,}.")
    data = torch.frombuffer(text, dtype=torch.uint8).unfold(0, args.tokens, args.tokens)

    torch.manual_seed(0)
    model = Model(args.width, args.layers).to(ring.device)
    parallelize(model, ring.mesh, torch.bfloat16 if ring.device.type == "cuda" else torch.float32)
    # The weights are on two meshes, with and without "tp", and one foreach call takes only one.
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, foreach=False)

    for step, tokens in enumerate(DataLoader(data, sampler=ring.sampler(data)), 1):
        loss = loss_of(model, ring, tokens.long())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach().clone())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total / dist.get_world_size():.6f}", flush=True)
    checkpoint.save(model.state_dict(), checkpoint_id=args.out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(arguments())
