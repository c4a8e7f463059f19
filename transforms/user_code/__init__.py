"""Imports and calls users' functions, and records what they make and read."""
