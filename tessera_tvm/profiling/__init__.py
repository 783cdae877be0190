"""Measures where a compiled model's time goes, and how near each kernel is to its roofline."""
