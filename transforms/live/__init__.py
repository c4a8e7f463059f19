"""Tools for models that are alive in this process."""
