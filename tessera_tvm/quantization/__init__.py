"""Searches for the layers of a model that can run in a narrower dtype."""
