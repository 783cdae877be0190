"""From a model in another framework to Relax, weights and a signature."""
