"""A model runner on MLX that parent programs spawn and talk to over HTTP."""
