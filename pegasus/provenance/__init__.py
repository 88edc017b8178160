"""What explains a run later: who started it, with what, and what it said."""
