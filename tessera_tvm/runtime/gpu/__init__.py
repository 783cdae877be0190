"""Runs a model on a GPU, or on the emulator, through the device's driver."""
