"""From a model and its inputs to output ids."""
