"""Generating: a prompt or a chat in, text out."""
