"""The import phase: converts a model's traced graphs to one Relax function with a signature."""
