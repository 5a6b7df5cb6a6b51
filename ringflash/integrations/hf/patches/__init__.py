"""What `enable` replaces in a model: one module for each kind of layer."""
