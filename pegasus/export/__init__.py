"""From a trained model to a directory that another program serves."""
