"""What an operator sees of a running service: its metrics, and the images that it was unsure of."""
