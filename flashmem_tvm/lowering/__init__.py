"""From launches to an entry: the arena, the steps, and the calling convention."""
