"""What the algorithms that learn from recorded steps share."""
