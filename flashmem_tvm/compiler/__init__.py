"""The stages in order, from a model to a package, and their options."""
