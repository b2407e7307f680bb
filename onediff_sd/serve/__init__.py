"""`onediff-sd serve`: OpenAI's images API on an `Engine`.

A request goes from `app` (HTTP) through `body` (its fields) to a `worker`, whose `batcher` owns the GPU.
`server` runs the process, and `on_ray` puts a worker on each GPU of a cluster.
"""
