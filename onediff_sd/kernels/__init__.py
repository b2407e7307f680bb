"""Fused ops, one to a file: a PyTorch reference that specifies it, then the Triton kernel that a GPU runs.

Activations have their channels on the last axis.
"""
