"""Requests to serve: generated, or read from files."""
