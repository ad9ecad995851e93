"""Images and audio: turned into embeddings by mlx-vlm, which is imported only when some arrive."""
