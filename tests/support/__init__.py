"""What tests import or run."""
