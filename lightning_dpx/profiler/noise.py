"""The gradient noise scale (McCandlish et al., 2018): the batch at which a gradient's noise is as large as its mean.

The gradient of b samples has the expected squared norm |G|² + S / b. The replicas' gradients and their sum give that
for two values of b, and so |G|² and S. The noise scale is S / |G|².
"""

from collections import deque

import numpy as np

_FEWEST, _MOST = 8, 256


class NoiseScale:
    """Averages S and |G|² apart, since one measurement of |G|² may well be negative."""

    def __init__(self) -> None:
        self._measured: deque[tuple[float, float]] = deque(maxlen=_MOST)

    def add(self, own: np.ndarray, total: np.ndarray, samples: np.ndarray) -> None:
        """By rank and step: the squared norm of what each replica has sent, and its samples. By step: that of the
        sum."""
        for sent, whole, counts in zip(own.T[total > 0], total[total > 0], samples.T[total > 0]):
            real, batch = counts > 0, counts.sum()
            if real.sum() > 1 and np.isfinite([whole, *sent]).all():
                # Each replica has sent its gradient times its share of the batch.
                noise = ((sent[real] * batch / counts[real]).sum() - whole) * batch / (real.sum() - 1)
                self._measured.append((noise, whole - noise / batch))

    @property
    def value(self) -> float | None:
        """None until |G|² stands out from its own error."""
        if len(self._measured) < _FEWEST:
            return None
        noise, signal = np.array(self._measured).T
        known = signal.mean() > 2 * signal.std() / len(signal) ** 0.5 and noise.mean() >= 0
        return float(noise.mean() / signal.mean()) if known else None
