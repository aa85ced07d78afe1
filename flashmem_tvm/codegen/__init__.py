"""Targets, and the printers that spell a scheduled kernel for a GPU API."""
