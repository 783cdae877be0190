"""The phases, in order: export, import, lower, generate code, link."""
