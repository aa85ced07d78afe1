"""What the commands do with a package: bench, check, report, export and demo."""
