"""Train DLRM click models on your own log, on any number of devices."""
