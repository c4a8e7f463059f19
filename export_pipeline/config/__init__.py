"""What users ask for: the settings of an export, and the file that lists them."""
