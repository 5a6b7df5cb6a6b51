"""Benchmarks and planning tools: one module a command."""
