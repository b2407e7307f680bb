"""The calibration file, the statistics behind it, the quality gate and its report."""
