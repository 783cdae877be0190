"""Runs one compilation: checks the options, drives passes and codegen, and builds an artifact."""
