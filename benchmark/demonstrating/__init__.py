"""Behind demonstrations.py: playing episodes, and writing them for Minari."""
