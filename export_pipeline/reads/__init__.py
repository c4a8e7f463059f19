"""What a builder or a preprocessing function read, and whether all of it is still the same."""
