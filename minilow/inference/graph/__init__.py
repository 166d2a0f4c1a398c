"""A frozen model as data: its nodes, their checks, the passes over them, and its file."""
