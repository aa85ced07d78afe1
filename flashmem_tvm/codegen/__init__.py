"""Targets, and the printer that spells a scheduled kernel for a GPU API."""
