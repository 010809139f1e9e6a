"""A simulated fleet that drives the real SDK."""
