"""Printing a scheduled function as SPIR-V 1.3, for Vulkan 1.1; docs/vulkan.md has the reasons."""
