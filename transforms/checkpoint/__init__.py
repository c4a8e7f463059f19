"""TensorFlow checkpoints (tensor bundles), read and written as streams."""
