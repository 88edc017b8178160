"""Choosing a checkpoint, scoring it, and the files that hold the scores."""
