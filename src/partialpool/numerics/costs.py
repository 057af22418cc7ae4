"""The thresholds of cost that choose an engine or a rule.

A cost is in rough seconds, counted from a problem's size and never read from a clock, so that results repeat.
"""

# Seconds that may be spent:
MOMENT = 0.01  # what the default tolerance spends on going from its usual aim toward its finest
SECOND = 1.0  # and on going from its limit to its usual aim
BRIEF = 0.05  # on making an answer a little more exact than it need be
NOTES = 0.5  # on the checks that go into every fit's notes
DRAWS = 1.0  # on distinct draws of the hyperparameters
BATCH = 4e-3  # the least that is worth splitting between threads
GRID = 100.0  # the most for one rule
SAMPLING = 240.0  # the most for importance sampling
LEAVING_OUT = 600.0

# Estimates of work:
GRADIENT = 1.2e-8  # seconds for each row
GRADIENT_ROWS = 3_000  # what a gradient costs besides its rows, counted as more rows
GRADIENTS_PER_DRAW = 300  # for one that is as good as independent
TABLES = (
    50_000  # likelihoods, in whose time costly values may be found at all the nodes that they need
)
POINTS_BY_SQUARE = 25  # a polynomial rule takes about this times d² points
SAMPLED_BY_SQUARE = 1_000  # importance sampling takes about this times d² points

# Seconds for one node:
TERM = 1e-9  # of one term of a polynomial
VALUE = 1e-7  # of one value in a table
CORRECTED_VALUE = 3e-6  # of one row's marginal in the latent engine
NORMAL_CAVITY = 1e-7  # of one left-out row, if it is normal
CAVITY = 1e-6  # and if it is not
CAVITY_WITH_TAIL = 4e-6  # the same, with its quantile
FITTED_POINT = 4e-4  # what the polynomial rule itself spends on it
POINT = 1.5e-6  # what importance sampling itself spends on it
TRIVIAL = 2e-6  # below this, no effort to spare nodes pays
# Above this times d³, a polynomial pays even with the many points that long tails need.
FOR_TAILS = 2e-7
THREADED = 1e-5  # below this, a batch of nodes is too small to split, so threads take whole batches
CHEAP = 5e-5  # below this, a second look at every node is affordable
COSTLY = 1e-4  # above this, searches try less and samples start smaller
UNSAMPLED = 2e-3  # above this, importance sampling is out of reach
STAND_IN = 3e-4  # above this, a polynomial stands in even for one or two hyperparameters

# Sizes:
BLAS_THREADED = 3_000  # dense effects, from which threads share one node, not take one each
ITERATED = 1_000  # crossed effects besides the largest factor's, from which iteration is tried
MOST_DENSE = 12_000  # the same, up to which they are factored if iteration is not accurate
MOST_FACTORED = 12_000  # the same, where iteration is no choice
MOST_CROSSED = 2_000_000  # effects in all, for iteration
DRAW_NODES = 24, 256  # the fewest and most that stand for all draws, where each is costly
MOST_EXACT_COEFFICIENTS = 5  # with which the exact rule may be tried first
MOST_HYPERPARAMETERS = 25  # with which it may be tried at all
MOST_GRID_ROWS = 3_000  # of other families, whose effects are then summed over a grid
MOST_NESTED_INFORMATION = (
    100  # of an inner group, with which nested intercepts are summed over a lattice
)
FEW_GROUPS = 12  # in some factor, below which a polynomial needs many points for the tail
MANY_GROUPS = 200  # in every factor, from which the hyperparameters may be nearly normal
MANY_ROWS = 20_000  # from which, without groups, they are as good as known
