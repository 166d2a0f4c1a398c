"""Convolutions and their adjoints, on floats, integers and bits."""
