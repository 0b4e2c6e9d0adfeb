"""Behind transfer.py and embeddings.py: a TE-PPO policy at latents of our choosing."""
