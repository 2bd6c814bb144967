"""Episodes in a window or a video file."""
