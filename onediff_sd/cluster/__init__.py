"""Ray, as `batch` and `serve` both use it. Import the other modules only inside `joining.connected`."""
