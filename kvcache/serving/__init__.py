"""The index with a clock: how long requests wait in an engine like vLLM. Times are predicted."""
