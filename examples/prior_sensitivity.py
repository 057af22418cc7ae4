"""Eight schools: under a "vague" inverse gamma, the SD between schools follows the prior."""

from pathlib import Path

import partialpool as pp

fit = pp.fit("effect | se(se) ~ (1 | school)", Path(__file__).with_name("eight_schools.csv"))
priors = [f"inv_gamma_variance({e}, {e})" for e in (1, 0.1, 0.001)] + ["flat", "half_t(3, 25)"]
found = fit.sensitivity({prior: {"sd": prior} for prior in priors})
for row in found.table.filter(kind="scale").iter_rows(named=True):
    print(f"{row['prior']:33} median SD {row['median']:.2f}, upper limit {row['upper']:.1f}")
print(*found.notes, sep="\n")
