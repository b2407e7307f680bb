"""Graphs, shapes, expressions and rewriting, for the compiler and the backends."""
