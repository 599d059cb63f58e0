"""Recipes, augmentation, the loop and the run's report."""
