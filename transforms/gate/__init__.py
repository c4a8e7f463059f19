"""The gate: does the result answer as the source did?"""
