"""The model registry: versioned checkpoints, their model cards and the promotion rule."""
