"""The `adaptive` policy. docs/adaptive.md explains the method."""
