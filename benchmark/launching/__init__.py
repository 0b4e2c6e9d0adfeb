"""Behind run.sh: planning seeds and sweeps, and running them here or on Slurm."""
