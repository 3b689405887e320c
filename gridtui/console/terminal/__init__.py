"""Terminal output for slow connections: frame diffing, non-blocking writes and throttling."""
