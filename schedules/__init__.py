"""Kernel families: for each, a plan and the one schedule that carries plans out."""
