"""`accelerate`, which compiles Hugging Face models behind their own interface."""
