"""What each column holds, and how its cells are read."""
