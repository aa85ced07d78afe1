"""The work behind the commands bench, check, report, export, doctor and demo."""
