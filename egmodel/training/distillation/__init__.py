"""The DINOv2 teacher, its pseudo-labels and its features."""
