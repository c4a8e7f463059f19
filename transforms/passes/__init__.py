"""Checks and edits of a graph's protos. They need none of the model's code."""
