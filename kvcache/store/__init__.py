"""The store: an index with real arrays behind it."""
