"""The baselines. Unlike the rest of the package, they call `torch.distributed` directly."""
