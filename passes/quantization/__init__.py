"""Graph IR passes that move GEMMs and convolutions to narrower dtypes, as `precision=` asks."""
