"""Batch inference: a file of rows in, a line of answers for each row out, on any Beam runner."""
