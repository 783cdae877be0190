"""Text generation with a compiled language model and a key-value cache."""
