"""The stages that touch a model. Each is a plain function that runs in a child process.

A stage takes a `Work` and an empty local folder, writes only there, and returns a new `Work`.
"""
