"""Steps, named values and witnesses, all from running a program again with more recorded."""
