"""Readers for the tabular files that users supply: feeds, manifests and vocabularies."""
