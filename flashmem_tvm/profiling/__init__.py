"""Measuring a device, for the planner; see docs/planning.md."""
