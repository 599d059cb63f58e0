"""Finding a data set's wrong labels and near-duplicates."""
