"""Behind speed.py and gpu_check.py: timing simulation and training."""
