"""Captures any `nn.Module` as a weightless graph, fuses it, and runs it while its guards hold."""
