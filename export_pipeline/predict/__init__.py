"""Batch inference: a file of rows in, a row of answers for each out, on any Beam runner."""
