"""Walking and editing the graph of a MetaGraph, its function library included."""
