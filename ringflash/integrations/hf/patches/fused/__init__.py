"""Fewer passes over memory around a layer's matmuls: norms, gates, RoPE, LoRA, experts and latent keys.

No family is named. The stock code is first run on a few numbers on the CPU, and a kernel takes its place only
if it computes just what the kernel does.
"""
