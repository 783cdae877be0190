"""Shows what became of a model, and where its time goes."""
