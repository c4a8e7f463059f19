"""`serving_images`: a signature that takes image files, in front of one that takes pixels."""
