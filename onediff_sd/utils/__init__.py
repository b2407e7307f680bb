"""Files, logging, garbage collection, profiling and shared types."""
