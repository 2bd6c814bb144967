"""Learning curves from run folders: reading runs, grouping them, summarising seeds and drawing."""
