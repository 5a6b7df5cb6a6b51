"""Recurrences and short convolutions across a ring. Start reading at `stitching`."""
