"""Task allocation for teams of unlike robots."""
