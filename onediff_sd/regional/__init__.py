"""Regional compilation with `torch.compile`, and the trainers' flags for it."""
