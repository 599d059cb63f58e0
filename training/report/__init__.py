"""A run's one-page HTML report and its list of mistakes, about the checkpoint that it kept."""
