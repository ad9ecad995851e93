"""Layer caches, the prefix tree and saved caches."""
