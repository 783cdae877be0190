"""Real architectures with seeded weights, which `example:NAME` selects on the command line."""
