"""Many images into one folder, in this process or on Ray. `job.run` holds the path of a batch."""
