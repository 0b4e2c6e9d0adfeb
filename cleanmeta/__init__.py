"""Single-file scripts for multi-task and meta reinforcement learning on Meta-World."""
