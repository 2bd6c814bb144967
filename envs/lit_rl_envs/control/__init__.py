"""Two classic control problems, with the dynamics of their Gymnasium namesakes."""
