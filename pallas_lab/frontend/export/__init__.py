"""Lowers a traced function for a TPU, or binds it to real devices."""
