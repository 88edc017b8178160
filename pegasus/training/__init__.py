"""The estimator, its step and its logs."""
