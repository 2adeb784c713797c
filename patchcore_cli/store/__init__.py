"""The files we write. No other package knows their formats."""
