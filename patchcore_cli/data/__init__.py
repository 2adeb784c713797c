"""Discovery of images, their labels and their masks, for every command."""
