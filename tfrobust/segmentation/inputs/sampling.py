"""Decides which samples an epoch draws, and in what order."""

from __future__ import annotations

import dataclasses

import numpy as np

ANY_CLASS = -1

# A data set larger than this is visited a part at a time, so that all the crops of an image are
# cut while it is in the cache.
PART_BYTES = 2**29


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    """The draws of each epoch, which depend on its number and the seed alone.

    Attributes:
        crops: How many windows each sample gives in an epoch, on average.
        nbytes: The memory that each sample takes once decoded.
        class_pixels: A row for each sample, of its pixels in each class.
        rare_share: The share of draws that go to a class, the rarer the likelier, and then to a
            sample that holds it. Every sample is still drawn once at least.
        multiple: Extra draws round the length of an epoch up to a multiple of this.
        shuffle: Whether the order is random.
        seed: Where all of its randomness comes from.
    """

    crops: np.ndarray
    nbytes: np.ndarray
    class_pixels: np.ndarray | None = None
    rare_share: float = 0.0
    multiple: int = 1
    shuffle: bool = True
    seed: int = 0

    def __len__(self) -> int:
        draws = int(self._even_crops().sum()) + self._rare_draws()
        return draws + -draws % self.multiple

    def draws(self, epoch: int) -> np.ndarray:
        """Returns a row for each draw: the sample, the class that it should show, and a seed."""
        random = np.random.default_rng([self.seed, epoch])
        samples = np.repeat(np.arange(len(self.crops)), self._even_crops())
        missing = len(self) - len(samples) - self._rare_draws()
        samples = np.concatenate([samples, random.choice(samples, missing)])
        rows = np.column_stack([samples, np.full_like(samples, ANY_CLASS)])
        rows = np.concatenate([rows, *self._rare_rows(random)])
        if self.shuffle:
            rows = random.permutation(rows)
            order = random.permutation(len(self.crops))
            part = np.empty_like(order)
            part[order] = (np.cumsum(self.nbytes[order]) - self.nbytes[order]) // PART_BYTES
            rows = rows[np.argsort(part[rows[:, 0]], kind="stable")]
        return np.column_stack([rows, random.integers(2**63, size=len(rows))]).astype(np.int64)

    def _even_crops(self) -> np.ndarray:
        return np.maximum(np.round(self.crops * (1 - self.rare_share)), 1).astype(int)

    def _rare_draws(self) -> int:
        if self.class_pixels is None or not self.class_pixels.any():
            return 0
        return round(int(self._even_crops().sum()) * self.rare_share / (1 - self.rare_share))

    def _rare_rows(self, random: np.random.Generator) -> list[np.ndarray]:
        if self.class_pixels is None or not self._rare_draws():
            return []
        totals = self.class_pixels.sum(axis=0)
        present = np.flatnonzero(totals)
        # A few stray pixels are the rarest class of all, and must not take every draw.
        odds = np.maximum(totals[present] / totals.sum(), 0.005) ** -0.5
        counts = random.multinomial(self._rare_draws(), odds / odds.sum())
        rows = []
        for label, count in zip(present, counts, strict=True):
            holds = np.sqrt(self.class_pixels[:, label], dtype=np.float64)
            samples = random.choice(len(holds), count, p=holds / holds.sum())
            rows.append(np.column_stack([samples, np.full(count, label)]))
        return rows
