"""Finds the generating vector of the lattice in src/partialpool/integrate/importance/base_points.py.

It is built component by component (Cools, Kuo and Nuyens, 2006). Each component minimises the
worst-case error in a Korobov space, over the least possible, at the size where that ratio is largest.
"""

import numpy as np

BITS = 21
FEWEST_BITS = 5
DIMENSIONS = 32
WEIGHT = 0.15  # of each axis, by which projections on few axes count most

COUNT = 1 << BITS
PLACES = np.arange(COUNT)
KERNEL = 2 * np.pi**2 * ((PLACES / COUNT) ** 2 - PLACES / COUNT + 1 / 6)
# Up to its sign, every odd number is a power of 5. In that order the sums below are correlations.
CANDIDATES = np.array([pow(5, power, COUNT) for power in range(COUNT // 4)])


def next_component(products):
    sums = np.full(len(CANDIDATES), products[:: COUNT // 4] @ KERNEL[:: COUNT // 4])
    worst_ratios = np.zeros(len(CANDIDATES))
    for bits in range(3, BITS + 1):
        size = 1 << bits
        stride = COUNT // size
        added = CANDIDATES[: size // 4] % size * stride  # the points that half the size lacks
        spectrum = np.conj(np.fft.rfft(products[added])) * np.fft.rfft(KERNEL[added])
        sums += np.tile(2 * np.fft.irfft(spectrum, len(added)), stride)
        if bits >= FEWEST_BITS:
            squared_errors = (products[::stride].sum() + WEIGHT * sums) / size - 1
            worst_ratios = np.maximum(worst_ratios, squared_errors / squared_errors.min())
    return int(CANDIDATES[worst_ratios.argmin()])


def main():
    vector = [1]
    products = 1 + WEIGHT * KERNEL
    while len(vector) < DIMENSIONS:
        vector.append(next_component(products))
        products *= 1 + WEIGHT * KERNEL[PLACES * vector[-1] % COUNT]
    print(*vector)


if __name__ == "__main__":
    main()
