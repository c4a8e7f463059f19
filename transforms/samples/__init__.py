"""Rows as people save them, read as streams and fitted to a signature.

`formats.open_table` reads any format as rows; `feeds.read_batches` makes calls out of them.
"""
