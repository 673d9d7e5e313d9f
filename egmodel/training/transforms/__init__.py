"""Data augmentation of training crops."""
