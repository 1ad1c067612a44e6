"""Predicts what the TPU compiler will reject, without it. docs/lint.md has the rules."""
