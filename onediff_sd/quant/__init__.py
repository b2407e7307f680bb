"""8 bits: the calibration file, measuring a model, and the layers that result."""
