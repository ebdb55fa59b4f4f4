"""Token counts and embeddings: what a format declares of each, and how they are translated."""
