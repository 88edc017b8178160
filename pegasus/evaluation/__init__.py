"""Using and scoring a finished run."""
