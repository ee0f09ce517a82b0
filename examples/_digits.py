"""scikit-learn's 8×8 digits, which come with the package."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def load_split(seed: int) -> list[np.ndarray]:
    """Training images, held-out images (a quarter), and the labels of each. Pixels are in ±1."""
    x, y = load_digits(return_X_y=True)
    x = (x / 8 - 1).astype(np.float32)
    return train_test_split(x, y, test_size=0.25, stratify=y, random_state=seed)
