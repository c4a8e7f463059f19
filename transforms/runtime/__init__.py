"""Loads SavedModels and runs requests on them, in the C++ and Python loaders."""
