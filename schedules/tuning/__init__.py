"""What tuning may vary in each family's plans, and how its records are found."""
