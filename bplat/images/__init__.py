"""From a file's bytes to the array that a model takes."""
