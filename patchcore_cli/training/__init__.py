"""The steps that make and change a model."""
