"""Where the arithmetic is done, for training and decoding alike."""
