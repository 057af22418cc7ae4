"""From a CSV of capacities to the worst cell and each cell's life."""

from pathlib import Path

import partialpool as pp

fit = pp.fit("capacity ~ cycle + (cycle | cell)", Path(__file__).with_name("twelve_cells.csv"))

# A life extrapolates the line, so first see whether the line fits.
print(*fit.check().notes, sep="\n")

worst = fit.rank("cycle").sort("p_worst", descending=True).row(0, named=True)
print(f"\nMost likely to fade fastest: {worst['group']}, with a chance of {worst['p_worst']:.0%}.")

print("\nCycles until 80% of the first capacity, with 90% intervals:")
for cell in fit.crossing("cycle", 0.8, relative=True, level=0.9).iter_rows(named=True):
    print(
        f"{cell['group']:6}{cell['median']:4.0f} ({cell['lower']:.0f} to {cell['upper']:.0f}),"
        f" {cell['extrapolation']:.1f} times as far as the data reach"
    )
