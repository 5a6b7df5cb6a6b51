"""One kernel each for RMSNorm, the gated activation and RoPE, for 16-bit activations on a GPU.

No family is named. The stock code is first run on a few numbers on the CPU, and a kernel takes its place only
if it computes just what the kernel does.
"""
