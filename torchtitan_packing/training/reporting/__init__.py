"""What a run says of itself: the console, metrics and traces."""
