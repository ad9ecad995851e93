"""Speculative decoding: guesses that the one step verifies."""
