"""Signals, models and calibration. No I/O and no clock."""
