"""Vocabularies, words and sentences, and the gaps that pre-training makes."""
