"""Seeded inputs, made up from what a signature and its graph accept."""
