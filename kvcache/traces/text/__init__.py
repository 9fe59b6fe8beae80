"""Chats and prompts as text, and how an engine turns them into tokens."""
