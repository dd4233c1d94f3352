"""Each format's tile loop."""
