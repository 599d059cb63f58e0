"""Signs that a data set was not read as its owner meant. Each gives a warning, and changes nothing."""
