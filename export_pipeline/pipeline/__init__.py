"""Runs planned exports through the stages, on Beam or not, and publishes them."""
