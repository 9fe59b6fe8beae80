"""Policies see metadata and only decide. The store owns bytes, counters and the clock."""
