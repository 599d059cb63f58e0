"""Cluster and attention maps, as in the paper's Figure 4."""
