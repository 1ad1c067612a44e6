"""The machine that generated code runs on. Each core runs until it blocks, and records."""
