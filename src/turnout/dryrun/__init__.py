"""Looking at a call without running it."""
