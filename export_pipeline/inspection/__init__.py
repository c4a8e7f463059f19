"""What is in a model, and what differs between two: the work behind `inspect` and `diff`.

Every kind of file is opened as one `Contents`. None of its code runs, and weights are streamed.
"""
