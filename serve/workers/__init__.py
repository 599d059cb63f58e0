"""Several processes behind one port, which are still one service."""
