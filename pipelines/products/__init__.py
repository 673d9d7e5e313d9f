"""The `products` table: which item of an image is the product, and whether the feed agrees."""
