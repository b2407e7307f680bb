"""Traces one call of a module into a graph."""
