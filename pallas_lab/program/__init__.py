"""A function as plain data, free of JAX: its kernels, refs, names and promises."""
