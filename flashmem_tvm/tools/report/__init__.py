"""Showing a run: as one HTML page, or as a trace for Perfetto."""
