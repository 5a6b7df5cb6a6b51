"""What works on runs: recurrences, short convolutions, and a tree's windows. Start reading at `stitching`."""
