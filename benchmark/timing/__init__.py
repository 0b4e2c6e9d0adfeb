"""Behind speed.py: timing simulation, training and updates."""
