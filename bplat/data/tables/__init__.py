"""From a table to labelled images: its text, then its columns, its rows, and the files that they name."""
