"""Graph IR optimisations. None depends on the target."""
