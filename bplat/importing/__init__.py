"""`bplat import`: a network, its classes and its preprocessing become a card."""
