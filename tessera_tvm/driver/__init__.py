"""The compiler driver: `compile` imports a model, tunes it if asked, and builds it."""
