"""Preparing a log once, and reading batches from the result."""
