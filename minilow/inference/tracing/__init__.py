"""From a model that runs to its graph."""
