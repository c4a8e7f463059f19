"""`optimize`: passes that fold and fuse a float32 graph. They change its answers by rounding."""
