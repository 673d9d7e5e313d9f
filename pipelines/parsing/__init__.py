"""The parse pipeline: list the source, plan against the `images` table, run inference on Ray, commit."""
