"""Bayesian optimisation of one task's latent, from the returns of episodes alone."""

import numpy as np
from scipy.spatial.distance import cdist, pdist

NOISE = 0.1  # the share of the returns' variance that is put down to the goal, and not to the latent
NEW_CANDIDATES = 200


class LatentSearch:
    """A Gaussian process over returns. It gains from a space in which latents that are near behave alike."""

    def __init__(self, embeddings: np.ndarray, rng: np.random.Generator) -> None:
        self.embeddings, self.rng = embeddings, rng
        distances = pdist(embeddings)
        self.scale = float(np.median(distances[distances > 0])) if distances.any() else 1.0  # so that units do not matter
        self.tried: list = []  # the caller appends each episode's latent and return

    def kernel(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.exp(-2 * cdist(first, second, "sqeuclidean") / self.scale**2)

    def predict(self, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of each candidate's standardised return."""
        tried, returns = map(np.array, zip(*self.tried, strict=True))
        similarity = self.kernel(tried, candidates)  # (tried, candidates)
        weights = np.linalg.solve(self.kernel(tried, tried) + NOISE * np.eye(len(tried)), similarity)
        standardised = (returns - returns.mean()) / (returns.std() or 1.0)
        return standardised @ weights, np.sqrt((1 - (weights * similarity).sum(0)).clip(0))

    def best(self) -> np.ndarray:
        """The tried latent with the highest predicted return, which one lucky goal cannot decide; at first, the centre."""
        latents = np.array([latent for latent, _ in self.tried])
        return latents[self.predict(latents)[0].argmax()] if self.tried else self.embeddings.mean(0)

    def propose(self) -> np.ndarray:
        """The most promising of the embeddings, and of steps from the best latent along their differences."""
        if not self.tried:
            return self.best()
        first, second = self.embeddings[self.rng.integers(len(self.embeddings), size=(2, NEW_CANDIDATES))]
        steps = self.rng.uniform(0, 0.5, (NEW_CANDIDATES, 1)) * (first - second)
        candidates = np.vstack([self.embeddings, self.best() + steps])
        mean, std = self.predict(candidates)
        is_embedding = np.arange(len(candidates)) < len(self.embeddings)  # those are known to be skills
        return candidates[(mean + np.where(is_embedding, 3, 1) * std).argmax()]
