"""`flashmem check`: a package against its model's own runtime."""
