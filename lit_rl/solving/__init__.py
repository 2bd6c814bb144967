"""From instance files to checked solutions."""
