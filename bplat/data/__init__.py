"""Labelled images, from the forms in which people have them."""
