"""Compile the kernels for a GPU that is not there, and show what their main loops cost.

    python -m tests.kernels.offline hopper sm_90 128 128/dropout 192-128/deterministic/float16

A case is a head size, or those of keys and values, then any options. Each kernel gives one line of
JSON. Triton must not be interpreting.
"""

import collections
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from ringflash.base.masks.spec import MaskSpec
from ringflash.kernels.contract import AttentionParams, BackwardInputs
from ringflash.kernels.local import LocalAttention
from ringflash.kernels.sampling.record import record_size

SHARED_BYTES = {
    "sm_80": 166912,
    "sm_86": 101376,
    "sm_89": 101376,
    "sm_90": 232448,
    "sm_100": 232448,
    "sm_120": 101376,
    "gfx942": 65536,
}
OPTIONS = {
    "softcap": {"softcap": 30.0},
    "alibi": {"slopes": torch.ones(1, 8)},
    "sinks": {"sinks": torch.ones(8)},
    "dropout": {"dropout": 0.1, "seed": torch.tensor([1])},
    "fp8": {"fp8": True},
    "deterministic": {"deterministic": True},
    "sampled": {"tolerance": 0.02, "seed": torch.tensor([1])},
}


def pretend(gpu):
    """From now on a launch only compiles, for `gpu`. Returns the list that the kernels are added to."""
    target = GPUTarget("hip", gpu, 64) if gpu.startswith("gfx") else GPUTarget("cuda", int(gpu[3:]), 32)
    properties = {"max_shared_mem": SHARED_BYTES[gpu], "multiprocessor_count": 132}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
            utils=SimpleNamespace(get_device_properties=lambda device: properties),
        )
    )
    compiled, run = [], triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        if kernel not in compiled:
            compiled.append(kernel)

    triton.JITFunction.run = compile_only
    return compiled


def launch(backend, case, tokens=256, mask=None):
    """Both passes of one case, on the CPU's memory."""
    sizes, *words = case.split("/")
    dims = [int(n) for n in sizes.split("-")]
    dtype = next((getattr(torch, word) for word in words if "float" in word), torch.bfloat16)
    params = AttentionParams(
        0.1, **{k: v for word in words if "float" not in word for k, v in OPTIONS[word].items()}
    )
    q, k, v = (torch.zeros(1, tokens, *s, dtype=dtype) for s in ((8, dims[0]), (2, dims[0]), (2, dims[-1])))
    plan = LocalAttention(mask or MaskSpec(causal=True), 1, tokens, tokens, q.device)
    record = torch.zeros(record_size(q, v, 1), dtype=torch.uint8) if params.tolerance else None
    result = plan.forward(q, k, v, params, backend, record)
    plan.backward(BackwardInputs(q, k, v, result, result.out, None, record), params, backend)


def launch_decoding(case):
    """A step that appends, rotates and splits. Its options are `fp8`, `float32`, `paged` and `rows=64`."""
    from ringflash.kernels.decode import portable
    from ringflash.ops.decode import Cache, Rotary, decode, dispatch

    dim, *words = case.split("/")
    rows = next((int(word.removeprefix("rows=")) for word in words if "=" in word), 64)
    dtype, shapes = (
        torch.float32 if "float32" in words else torch.bfloat16,
        ((2, rows // 2), (2, 1), (512, 1)),
    )
    q, new, cache = (torch.zeros(2, *shape, int(dim), dtype=dtype) for shape in shapes)
    cache, scale = (cache.to(torch.float8_e4m3fn), torch.ones(1)) if "fp8" in words else (cache, None)
    table = torch.zeros(2, 2, dtype=torch.int32) if "paged" in words else None
    options = dict.fromkeys(
        ["starts", "positions", "window", "scale", "softcap", "alibi_slopes", "sinks", "out_dtype"]
    )
    options |= {"new": (new, new), "rotary": Rotary(*torch.zeros(2, 1024, 16)), "causal": True, "splits": 3}
    dispatch.run = lambda args, _: portable.run(args)
    decode(q, Cache(cache, cache, table, scale, scale), torch.ones(2).int(), **options)


def launch_tokenwise(case):
    """Both passes of the forms of the gate, the rotation and the routing, on rows of `case` columns."""
    from ringflash.kernels import tokenwise
    from ringflash.kernels.gating import Gating
    from ringflash.kernels.rotation import Rotation

    x, numbers = torch.zeros(16, int(case), dtype=torch.bfloat16, requires_grad=True), torch.zeros(16).long()
    rows = tokenwise.ExpertRows(torch.ones(16, requires_grad=True), x.detach(), numbers.int())
    clamped, table = (
        Gating("interleaved", limit=7.0, slope=1.702, shift=1.0),
        torch.zeros(1, 16, 32).bfloat16(),
    )
    results = [tokenwise.gated([x], gating, rows) for gating in (Gating(), clamped)]
    results += [tokenwise.gated([x, x], Gating(gelu=True))]
    for neighbours in (False, False), (True, False), (True, True):
        results.append(
            tokenwise.rotated(x.view(1, 16, -1, 64), table, table, Rotation(32, 0, *neighbours), x.dtype)
        )
    sum(y.sum() for y in results).backward()
    tokenwise.gated_backward_([x, x], Gating(), x)
    tokenwise.from_experts(tokenwise.to_experts(x[:2], numbers.view(2, 8)), numbers.view(2, 8))


def disassemble(kernel, flag):
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        env = {"PATH": os.path.dirname(tools.nvdisasm.path)}
        return subprocess.check_output([tools.cuobjdump.path, flag, cubin.name], env=env, text=True)


def main_loops(kernel):
    """The commonest instructions of each tight loop that has a matmul."""
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+ )?(\w+)(.*?);", disassemble(kernel, "-sass"))
    for end, op, operands in code:
        if op == "BRA" and (start := re.search(r"0x([0-9a-f]+)", operands)):
            loop = range(int(start.group(1), 16), int(end, 16) + 1)
            ops = collections.Counter(op for at, op, _ in code if int(at, 16) in loop)
            if ops["HGMMA"] + ops["QGMMA"] + ops["HMMA"] and ops["BRA"] < 12:
                common = " ".join(f"{n} {op}" for op, n in ops.most_common(12))
                yield f"{ops.total()}, {ops['LDL'] + ops['STL']} spilling: {common}"


def describe(kernel, loops):
    found = {"triton": triton.__version__, "kernel": kernel.name, "shared": kernel.metadata.shared}
    found["tensor_memory"] = getattr(kernel.metadata, "tmem_size", None) or 0
    if "cubin" in kernel.asm:
        found["spilled"] = int(re.search(r"STACK:(\d+)", disassemble(kernel, "-res-usage")).group(1))
    return {**found, "loops": list(main_loops(kernel))} if loops else found


if __name__ == "__main__":
    name, gpu, *cases = (word for word in sys.argv[1:] if word != "--loops")
    kernels = pretend(gpu)
    for case in cases:
        if name == "decode":
            launch_decoding(case)
        elif name == "tokenwise":
            launch_tokenwise(case)
        else:
            launch(importlib.import_module(f"ringflash.kernels.{name}"), case)
        for kernel in kernels:
            print(json.dumps({"case": case, **describe(kernel, "--loops" in sys.argv)}), flush=True)
        kernels.clear()
