"""Turns a Hugging Face model into the modules that are compiled as steps of generation."""
