"""The search for faster plans, on MetaSchedule."""
