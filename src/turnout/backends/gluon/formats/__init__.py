"""Each format's decoder."""
