"""Traces a function for a TPU that need not be there."""
