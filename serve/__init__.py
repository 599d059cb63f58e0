"""The HTTP service: routes, batching, limits and metrics."""
