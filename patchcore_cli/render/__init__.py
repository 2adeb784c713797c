"""Pictures, pages and machine-readable output."""
