"""Vocabularies, and the ids that stand for an example."""
