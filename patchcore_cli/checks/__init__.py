"""The ways to find fault with an image, and the search and the arrays that they work with."""
