"""Models as transformers stores them. None of this imports PyTorch or transformers."""
