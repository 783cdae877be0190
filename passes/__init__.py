"""The passes that take a model from imported Relax to Tile IR. `pipeline` lists them in order."""
