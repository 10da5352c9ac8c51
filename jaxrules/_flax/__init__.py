"""What `jaxrules.nnx` and `jaxrules.linen` are built from."""
