"""Reading TensorFlow Lite (LiteRT) files."""
