"""A seeded study of the default p-values' size and power, beside the exact conditional G test.

python -m benchmarks.thin_tables            # the table in docs/calibration.md
python -m benchmarks.thin_tables --random N # the largest sizes on N margins of every kind
python -m benchmarks.thin_tables --time     # what calibration adds to a screen

Tables with up to six cells are enumerated. Larger ones come from a Markov chain that swaps two
rows' classes, with weights that it learns so as to reach the far tail. Nothing here shares code
with the nulls under study.
"""

import argparse
import timeit
from dataclasses import dataclass
from functools import partial

import numba
import numpy as np
from scipy import sparse, special, stats

import screenfit as sf
from screenfit._backend.devices import CPU
from screenfit._stats.calibration import Calibration
from screenfit._stats.tables import Tables

LEVELS = (0.05, 1e-3, 1e-5, 1e-7)
DEPTH = 18.0  # the chain is flat in ln p down to minus this
AIMED_POWER = 0.7


def split(n, weights):
    """n rows shared out in proportion to the weights, without the parts that get none."""
    parts = np.diff(np.round(np.cumsum(weights) / np.sum(weights) * n), prepend=0).astype(int)
    return parts[parts > 0]


def one_to_twenty(count):
    return np.geomspace(1, 20, count)


MARGINS = {
    "2 x 2, 20 of 200, balanced": ([20, 180], [100, 100]),
    "2 x 2, 100 of 400, balanced": ([100, 300], [200, 200]),
    "2 x 2, 20 of 5,000, 1:20": ([20, 4980], [238, 4762]),
    "2 x 2, 300 of 2,100, 1:20": ([300, 1800], [100, 2000]),
    "3 x 2, 2 + 150 of 5,000, balanced": ([2, 150, 4848], [2500, 2500]),
    "3 x 2, 13 + 475 of 5,000, balanced": ([13, 475, 4512], [2500, 2500]),
    "3 x 2, 2 + 150 of 5,000, 1:20": ([2, 150, 4848], [238, 4762]),
    "3 x 2, 50 + 900 of 5,000, 1:20": ([50, 900, 4050], [238, 4762]),
    "2 x 20, 10 of 4,000, balanced": ([10, 3990], [200] * 20),
    "2 x 20, 30 of 4,000, balanced": ([30, 3970], [200] * 20),
    "2 x 20, 6 of 4,000, 1:20": ([6, 3994], split(4000, one_to_twenty(20))),
    "2 x 20, 20 of 4,000, 1:20": ([20, 3980], split(4000, one_to_twenty(20))),
    "4 x 14, 64 rows, balanced": ([16] * 4, split(64, [1] * 14)),
    "4 x 14, 64 rows, 1:20": ([16] * 4, split(64, one_to_twenty(14))),
    "4 x 14, 64 rows, one class 20 times the others": ([16] * 4, split(64, [20] + [1] * 13)),
    "4 x 14, 200 rows, 1:20": ([50] * 4, split(200, one_to_twenty(14))),
    "100 x 2, 200 rows, balanced": ([2] * 100, [100, 100]),
    "100 x 2, 500 rows, balanced": ([5] * 100, [250, 250]),
    "100 x 2, 500 rows, 1:20": ([5] * 100, [24, 476]),
    "100 x 2, 2,000 rows, 1:20": ([20] * 100, [95, 1905]),
}


@dataclass(frozen=True)
class Weighted:
    """Tables with one pair of margins, each with its share of the probability."""

    tables: np.ndarray  # (levels, classes, tables)
    weight: np.ndarray

    @property
    def g(self):
        one = self.tables[..., 0]
        expected = stats.contingency.expected_freq(one)[..., None]
        return 2 * special.xlogy(self.tables, self.tables / expected).sum(axis=(0, 1))


def log_pvalues(tables):
    """screenfit's default p-values, and the textbook's."""
    rows, found = int(tables[..., 0].sum()), []
    for calibrate in (True, False):
        calibration = Calibration(rows, CPU, calibrate)
        parts = np.array_split(tables, 1 + tables.size // 2**21, axis=-1)
        blocks = (Tables.of_grid(np.ascontiguousarray(one), one[..., 0].sum(0)) for one in parts)
        with CPU.activate():
            found.append(np.concat([calibration.test(one).log_pvalue for one in blocks]))
    return found


def enumerate_tables(levels, classes, effect=0.0):
    """Every table with two classes. `effect` is the log odds ratio from each level to the next."""
    levels = np.asarray(levels)
    ranges = [np.arange(min(total, classes[0]) + 1) for total in levels[:-1]]
    first = np.reshape(np.meshgrid(*ranges), (len(ranges), -1))
    first = np.vstack([first, classes[0] - first.sum(axis=0)])
    tables = np.stack([first, levels[:, None] - first], axis=1)
    tables = tables[..., (tables >= 0).all(axis=(0, 1))]
    log_weight = effect * np.arange(len(levels)) @ tables[:, 1]
    return Weighted(tables, special.softmax(log_weight - special.gammaln(tables + 1).sum((0, 1))))


@numba.njit
def _walk(x, y, log_odds, bonus, width, size, stride, rng):
    """`size` tables, their odds multiplied by exp(bonus[G // width]), and each G // width."""
    table = np.zeros(log_odds.shape, np.int32)
    for row in range(x.size):
        table[x[row], y[row]] += 1
    counts = np.arange(x.size + 2)
    h = 2 * counts * np.log(np.maximum(counts, 1))
    g = h[table.ravel()].sum() - h[table.sum(0)].sum() - h[table.sum(1)].sum() + h[x.size]
    g += 0.0137  # keeps common values of G off the edges
    movable = np.searchsorted(x, x[-1])  # a swap needs one row outside the last level
    tables, places = np.empty((size, *table.shape), np.int32), np.empty(size, np.int64)
    place = min(int(g / width), bonus.size - 1)
    for draw in range(size):
        for _ in range(stride):
            i, j = int(rng.random() * movable), int(rng.random() * x.size)
            r, c, s, d = x[i], y[i], x[j], y[j]
            if r != s and c != d:
                new = g + h[table[r, d] + 1] - h[table[r, d]] + h[table[s, c] + 1] - h[table[s, c]]
                new += h[table[r, c] - 1] - h[table[r, c]] + h[table[s, d] - 1] - h[table[s, d]]
                new_place = min(int(new / width), bonus.size - 1)
                gain = log_odds[r, d] + log_odds[s, c] - log_odds[r, c] - log_odds[s, d]
                gain += bonus[new_place] - bonus[place]
                if gain < 0 and rng.random() > np.exp(gain):
                    continue
                g, place = new, new_place
                table[r, c] -= 1
                table[s, d] -= 1
                table[r, d] += 1
                table[s, c] += 1
            y[i], y[j] = d, c
        tables[draw], places[draw] = table, place
    return tables, places


def favoured_cells(levels, classes):
    """Each class favours one level. Of just two, the first favours as few as can hold it."""
    if len(levels) > len(classes):
        return favoured_cells(classes, levels).T.copy()
    row, column = np.indices((len(levels), len(classes)))
    if len(levels) > 2:
        return row == column % len(levels)
    return (row == 0) & (np.cumsum(classes) - classes < levels[0])


def sample_tables(levels, classes, rng, size, effect=None):
    """Weighted draws from the null, or plain ones with log odds `effect` in favoured cells."""
    levels = np.sort(levels)
    x, y = (np.repeat(np.arange(len(totals)), totals) for totals in (levels, classes))
    rng.shuffle(y)
    df = (len(levels) - 1) * (len(classes) - 1)
    width = max(1.0, np.sqrt(df) / 5)
    bonus = np.zeros(int((3 * df + 300) / width))
    log_odds = (effect or 0.0) * favoured_cells(levels, np.asarray(classes))

    def walk(size):
        tables, places = _walk(x, y, log_odds, bonus, width, size, 60, rng)
        return tables, places, special.softmax(-bonus[places])

    for _ in range(8 if effect is None else 2):
        _, places, weight = walk(size // 8)
        if effect is None:
            tail, seen = (
                np.bincount(places, one, bonus.size)[::-1].cumsum()[::-1] for one in (weight, None)
            )
            bonus = np.minimum(-np.log(np.maximum(tail, tail[seen > 20].min())), DEPTH)
    tables, _, weight = walk(size)
    return Weighted(np.moveaxis(tables, 0, -1), weight)


def draw(levels, classes, rng, size, effect=None):
    if len(levels) * len(classes) <= 6 and len(classes) == 2:
        return enumerate_tables(levels, classes, effect or 0.0)
    return sample_tables(levels, classes, rng, size, effect)


def exact_test(null):
    """A function from G to its exact conditional p-value."""
    g = null.g
    order = np.argsort(g)
    tail = np.append(np.cumsum(null.weight[order][::-1])[::-1], 0)
    return lambda observed: tail[np.searchsorted(g[order], observed - 1e-6)]


def worst_size(log_pvalue, weight, lowest):
    """The largest ratio of true to nominal size, over every level from `lowest` to 0.1."""
    order = np.argsort(log_pvalue)
    level = np.maximum(np.exp(log_pvalue[order]), lowest)
    return np.max(np.cumsum(weight[order]) / level, where=level <= 0.1, initial=0)


def powers(levels, classes, exact, level, rng, size):
    """Our power and the exact test's, at the effect that gives the latter about AIMED_POWER."""
    low, high = 0.0, 12.0
    for _ in range(9):
        effect = (low + high) / 2
        trial = draw(levels, classes, rng, size // 4, effect)
        enough = trial.weight @ (exact(trial.g) <= level) > AIMED_POWER
        low, high = (low, effect) if enough else (effect, high)
    trial = draw(levels, classes, rng, size, high)
    ours = log_pvalues(trial.tables)[0] <= np.log(level)
    return trial.weight @ ours, trial.weight @ (exact(trial.g) <= level)


def study(names):
    print(
        "| Margins | Textbook size | Size | Power at 0.05 | At 1e-3 | At 1e-5 |\n"
        + "|---" * 6
        + "|"
    )
    for name in names:
        levels, classes = MARGINS[name]
        rng = np.random.default_rng(0)
        null = draw(levels, classes, rng, 200_000)
        ours, textbook = (worst_size(one, null.weight, 1e-7) for one in log_pvalues(null.tables))
        exact = exact_test(null)
        pairs = [powers(levels, classes, exact, level, rng, 20_000) for level in LEVELS[:3]]
        cells = " | ".join(f"{our:.2f} / {best:.2f}" for our, best in pairs)
        print(f"| {name} | {float(f'{textbook:.2g}'):,g} | {ours:.2f} | {cells} |", flush=True)


def random_totals(count, n, rng):
    """Equal, nearly equal, Zipf or log-normal totals, perhaps with a dominant or a rare one."""
    even, skewed = np.ones(count), np.exp(1.5 * rng.normal(size=count))
    weights, last = [
        (even, 1),
        (even, count * 10 ** rng.uniform(0, 2.3)),
        (even, 10 ** rng.uniform(-2.3, -0.5)),
        (rng.uniform(1, 1.3, count), 1),
        (1 / np.arange(1, count + 1), 1 / count),
        (skewed, 1),
        (skewed, count * 10 ** rng.uniform(1, 2.5)),
    ][rng.integers(7)]
    return np.sort(split(n, np.append(weights[:-1], last)))


def search(count, seed):
    rng, found = np.random.default_rng(seed), []
    while len(found) < count:
        shape = (
            rng.choice([2, 2, 2, 3, 3, 4, 6, 10, 30]),
            rng.choice([2, 3, 4, 6, 8, 14, 20, 40, 100]),
        )
        n = int(np.clip(np.prod(shape) * 10 ** rng.uniform(-0.9, 2), 8, 4000))
        # The chain moves the rows outside the largest level, so let those be the fewer.
        classes, levels = sorted((random_totals(side, n, rng) for side in shape), key=max)
        if min(len(levels), len(classes)) > 1 and n - levels[-1] <= 900:
            null = draw(levels, classes, rng, 50_000)
            size = worst_size(log_pvalues(null.tables)[0], null.weight, 1e-5)
            found.append((round(float(size), 2), levels.tolist(), classes.tolist()))
    print(
        f"{sum(size > 2 for size, *_ in found)} of {count} margins exceed twice the nominal size."
    )
    print("The largest:", *sorted(found, reverse=True)[:5], sep="\n")


def words(rng, presence):
    """50,000 documents of 100 words from 200,000, with Zipf's frequencies."""
    word = rng.permutation(200_000)[(200_000 ** rng.random(5_000_000)).astype(int) - 1]
    X = sparse.csr_array((np.ones(word.size, int), (np.arange(word.size) // 100, word)))
    return X > 0 if presence else X


def genotypes(rng, rows, width, missing=0.0):
    """Allele frequencies from 0.002 to 0.5, even on a log scale."""
    frequency = 10 ** rng.uniform(-2.7, -0.3, width)
    X = sum((rng.random((rows, width), np.float32) < frequency).astype(np.int8) for _ in range(2))
    return np.where(rng.random(X.shape, np.float32) < missing, np.int8(-127), X)


# Each makes X, and gives the weights of the classes.
TIMED = {
    "Word presence, 50,000 x 200,000, 20 classes": (lambda rng: words(rng, True), [1] * 20),
    "Word counts, the same": (lambda rng: words(rng, False), [1] * 20),
    "Genotypes, 5,000 x 20,000, classes 1:20": (lambda rng: genotypes(rng, 5000, 20_000), [1, 20]),
    "Genotypes, 2,000 x 50,000, 1% missing, 20 classes": (
        lambda rng: genotypes(rng, 2000, 50_000, 0.01),
        [1] * 20,
    ),
    "Three even levels, 2,000 x 50,000, 500 classes": (
        lambda rng: rng.integers(0, 3, (2000, 50_000), np.int8),
        [1] * 500,
    ),
    "Genotypes, 200 x 2,000, 2 classes": (lambda rng: genotypes(rng, 200, 2000), [1, 1]),
}


def times(names):
    print("| X | `calibrate=False` | Default |\n|---|---|---|")
    for name in names:
        (make, weights), rng = TIMED[name], np.random.default_rng(0)
        X = make(rng)
        y = rng.choice(len(weights), X.shape[0], p=np.divide(weights, sum(weights)))
        run = partial(sf.screen, X, y, missing_value=-127, progress=False)
        found = (timeit.repeat(partial(run, calibrate=one), number=1) for one in (False, True))
        print(f"| {name} |", *(f"{1000 * min(one):.3g} ms |" for one in found), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", default=[""], help='such as "4 x 14" (default: all)')
    parser.add_argument("--random", type=int, metavar="N")
    parser.add_argument("--seed", type=int, default=0, help="for the random margins")
    parser.add_argument("--time", action="store_true")
    arguments = parser.parse_args()
    if arguments.time:
        times([name for name in TIMED if name.startswith(tuple(arguments.shapes))])
    elif arguments.random:
        search(arguments.random, arguments.seed)
    else:
        study([name for name in MARGINS if name.startswith(tuple(arguments.shapes))])
