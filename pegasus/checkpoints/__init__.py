"""The run directory, and loading weights from it or from elsewhere."""
