"""One thin program for each verb. Only these read flags."""
