"""Listens in on programs that JAX compiles and runs itself."""
