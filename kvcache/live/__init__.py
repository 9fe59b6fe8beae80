"""Measure a real OpenAI-compatible server, and learn its costs."""
