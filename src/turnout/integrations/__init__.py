"""Plugins for other libraries. Each imports its library, and nothing else in Turnout does."""
