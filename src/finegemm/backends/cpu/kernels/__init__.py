"""Each function here writes one kernel, or a part of several, in the language of code.py."""
