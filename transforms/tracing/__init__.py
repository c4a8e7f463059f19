"""From live functions to a SavedModel that holds every piece of state they use."""
