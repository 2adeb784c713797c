"""From an image to a grid of patch vectors."""
