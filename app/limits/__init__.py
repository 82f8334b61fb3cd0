"""Authentication, and limits on memory, time and connections."""
