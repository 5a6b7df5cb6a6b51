"""Starting a job, moving tensors between its ranks, and checking that they agree. No attention here."""
