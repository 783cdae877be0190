"""The parts of tuning that a machine with no compiler needs: measuring, and records."""
