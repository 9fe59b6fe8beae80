"""The store and its indexes."""
