"""What Python programs call. It also takes models and samples as objects, and not as files."""
