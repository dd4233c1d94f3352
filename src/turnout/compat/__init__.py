"""Drop-in replacements for other libraries' functions. Each module is named for the library that it stands in for."""
