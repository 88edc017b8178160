"""From a pattern to packed batches, in host Python."""
