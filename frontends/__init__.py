"""The front ends, which import a model from another framework as Relax, weights and a signature."""
