"""What a run leaves for the checks and the timing: plain, typed data."""
