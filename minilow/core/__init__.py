"""Autograd and links. Nothing here knows a layer or a number format."""
