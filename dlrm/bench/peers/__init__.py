"""What we compare with. Only these may use `torch.distributed` on their own."""
