"""Models that need only NumPy."""
