"""The training loop, its step, and the callbacks around it."""
