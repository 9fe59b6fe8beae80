"""Serve traces from a store, and record what happened."""
