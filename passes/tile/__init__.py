"""From Schedule IR to Tile IR: plans are carried out."""
