"""Reading and building Graph IR: what the front ends, passes and schedules share."""
