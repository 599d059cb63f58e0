"""What an operator sees of a running service: its metrics, and the pictures that it was unsure of."""
