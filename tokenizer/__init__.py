"""Encoding, streaming decode and chat templates."""
