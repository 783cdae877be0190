"""The passes of the four levels. `pipeline` puts them in order."""
