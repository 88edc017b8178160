"""Gap-sentence generation: turns a document into an input with gaps, and their text."""
