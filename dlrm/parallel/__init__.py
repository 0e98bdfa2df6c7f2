"""Processes, device scopes and gradient exchange. The only user of `torch.distributed`.

`launch` needs no torch, so nothing is imported here.
"""
