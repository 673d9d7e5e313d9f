"""Converts logits to run-length encoded masks and per-item measurements."""
