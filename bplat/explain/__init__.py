"""Two views of an answer: the evidence for a class, and the cluster and attention maps of the paper's Figure 4."""

VIEW_OF_OPTION = {"label": "evidence", "layer": "maps", "head": "maps", "query": "maps"}
