"""CPU kernels underneath the model: trace one token once, replay it on many rows."""
