"""Kernels of recurrent layers, on one device: scans and short convolutions."""
