"""Turns a jaxpr into a program."""
