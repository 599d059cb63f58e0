"""The gate: the checks that hold an exported file to its checkpoint. parity.py runs them."""
