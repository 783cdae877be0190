"""Builds, inspects, prints and parses the Relax IR that front ends, passes and schedules share."""
