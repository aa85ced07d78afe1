"""What every stage needs and none owns: atomic writes, units, progress and notices."""
