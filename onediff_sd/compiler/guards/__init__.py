"""What a graph depends on, and the checks that it still holds."""
