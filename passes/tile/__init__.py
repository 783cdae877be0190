"""The pass from Schedule IR to Tile IR, which emits TIR for each kernel's plan."""
