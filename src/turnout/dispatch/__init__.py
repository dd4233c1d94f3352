"""From a public call to a backend: casts, checks, and the choice of backend."""
