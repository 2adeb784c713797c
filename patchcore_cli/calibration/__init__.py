"""Held-out scores, suspects, one scale for all the checks, and the threshold."""
