"""One checkpoint format for every engine and number of ranks: whole fp32 tensors, by name."""
