"""Graph IR passes that every model needs: one spelling for each operator, and repairs."""
