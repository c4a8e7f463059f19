"""Porting a SavedModel to another precision: a plan, then an apply that decides nothing."""
