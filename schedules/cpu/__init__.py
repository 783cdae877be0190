"""The machinery that CPU kernels share. They are TIR with explicit vectors."""
