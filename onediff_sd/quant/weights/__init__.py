"""The 8-bit weight, as its module sees it."""
