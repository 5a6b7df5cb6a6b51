"""`model.generate` on an enabled model. A training step runs none of this."""
