"""Moving a run between frameworks."""
