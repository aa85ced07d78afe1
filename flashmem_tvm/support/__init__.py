"""What every stage needs and none owns: errors, units, atomic writes, progress."""
