"""Finding, loading and stepping models."""
