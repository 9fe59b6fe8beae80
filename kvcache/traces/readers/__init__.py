"""One small reader for each trace format."""
