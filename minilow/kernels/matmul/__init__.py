"""Matrix products of floats, integers and bits."""
