"""Behind evaluate.py and video.py: loading a policy, scoring it and filming it."""
