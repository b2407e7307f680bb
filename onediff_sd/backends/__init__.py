"""Runs fused graphs."""
