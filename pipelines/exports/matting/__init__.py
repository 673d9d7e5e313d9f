"""Refines the coarse masks of the `items` table against the pixels of their image."""
