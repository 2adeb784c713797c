"""Choosing the patches that make the memory bank."""
