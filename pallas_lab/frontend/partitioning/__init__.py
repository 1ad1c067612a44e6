"""Asks XLA how it shards a function."""
