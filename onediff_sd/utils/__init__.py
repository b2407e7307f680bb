"""Files, logging, garbage collection and profiling."""
