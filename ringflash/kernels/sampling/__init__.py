"""A backward pass that computes a weighted sample of its tiles. docs/sampled-backward.md has the method.

Given an exact LSE and delta, each gradient is a sum over tiles. A tile that is computed with the chance
2^-level, and then counted 2^level times, leaves that sum unbiased. `record` keeps what forward saw of each
tile, `importance` estimates from that how much it adds, and `levels` draws the sample.
"""
