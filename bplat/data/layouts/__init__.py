"""One reader for each way of keeping a data set. Each returns a `Dataset`."""
