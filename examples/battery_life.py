"""From simulated cells with a knee to each cell's life, B10 and a backtest."""

import partialpool as pp

cells = pp.example("knee_cells")  # sixteen ran to the end, and eight stopped at cycle 1,000
fit = pp.fit("capacity ~ knee(cycle | cell)", cells)

print("Cycles until 80% of the first capacity, with 90% intervals:")
truth = dict(cells.select("cell", "true_life").iter_rows())
for cell in fit.crossing("cycle", 0.8, relative=True, level=0.9).iter_rows(named=True):
    known = f"; truly {truth[cell['group']]}" if cell["group"] in truth else ""
    print(
        f"{cell['group']:6}{cell['median']:.0f} ({cell['lower']:.0f} to {cell['upper']:.0f}){known}"
    )

print("\nOf all such cells, with a warranty of 1,300 cycles:")
print(fit.life("cycle", 0.8, relative=True, ages=[1300], level=0.9))

# Would the earlier rows have foretold the later ones?
print(*fit.backtest("cycle", keep=0.8).notes, sep="\n")
