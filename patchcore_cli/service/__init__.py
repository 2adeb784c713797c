"""Judging for as long as a line runs: over HTTP, and from a watched folder."""
