"""A .bed file that is read in place gives the answers of its unpacked calls."""

import pickle
import threading

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import screenfit as sf
from screenfit._backend import to_host
from screenfit._data import Classes, Weighting, block_of, containers, read_features
from screenfit._data.layouts.packed import PackedBlock
from tests.stores import check_scans, check_screen, check_screen_and_fit, check_tables

bed_reader = pytest.importorskip("bed_reader")


@pytest.fixture
def write_bed(tmp_path, monkeypatch):
    """Gives a file of allele counts, which stays packed however small it is."""
    monkeypatch.setattr(containers, "_near", lambda part: part)

    def write(X, count_A1=True, padding=0b01, **properties):
        path = tmp_path / f"{len([*tmp_path.iterdir()])}.bed"
        names = [f"x{at}" for at in range(X.shape[1])]
        bed_reader.to_bed(path, X, {"sid": names} | properties, count_A1)
        packed = np.memmap(path, np.uint8, "r+", 3).reshape(X.shape[1], -1)
        for unused in range(len(X) % 4 or 4, 4):  # the format leaves these bits open
            packed[:, -1] |= padding << 2 * unused
        packed.flush()
        return bed_reader.open_bed(path, count_A1=count_A1)

    return write


def genotypes(rows, snps, missing=0.02, seed=0):
    """Common and rare SNPs, of which one is mostly 1, one constant and one wholly missing."""
    rng = np.random.default_rng(seed)
    X = rng.binomial(2, rng.choice([0.02, 0.3, 0.5, 0.98], snps), (rows, snps)).astype(float)
    X[:, 0], X[:, 1], X[:, 2] = rng.binomial(2, 0.4, rows), rng.choice([0, 2, *[1] * 30], rows), 2
    X[rng.random(X.shape) < missing] = np.nan
    X[:, 3] = np.nan if missing else 0
    return X


@pytest.mark.parametrize("count_A1", [True, False])
@pytest.mark.parametrize(
    ("rows", "snps", "classes", "terms"),
    [(1, 5, 1, 1), (34, 1030, 2, 6), (64, 9, 70, 7), (2051, 12, 5, 20)],
)
def test_counts_and_products_equal_plain_sums(
    backend, kernels, write_bed, count_A1, rows, snps, classes, terms
):
    X, rng, device = genotypes(rows, snps), np.random.default_rng(1), backend.device
    (part,) = read_features(write_bed(X, count_A1, 0b01 if count_A1 else 0b11)).parts
    block, codes = block_of(part, device), rng.integers(-1, classes, rows)
    assert isinstance(block, PackedBlock)
    assert backend.host(block.cells).nbytes == snps * -(-rows // 4)

    values = block.common_values(4, True, classes)
    counts, others = block.counts(values, Classes(codes, classes, device))
    cells = np.nan_to_num(X, nan=-127)
    expected = [[(cells[codes == k] == one).sum(0) for k in range(classes)] for one in values]
    assert_array_equal(to_host(counts), expected)
    assert not to_host(others).any()
    assert_array_equal(to_host(block.floats(np.array([4, 1]))), X[:, [4, 1]].T)
    missing = sorted(zip(*map(to_host, block.missing_cells()), strict=True))
    assert missing == sorted(zip(*np.nonzero(np.isnan(X.T)), strict=True))

    used = rng.random(rows) < 0.9
    columns, weights = rng.normal(size=(rows, terms)) * used[:, None], rng.random(rows) * used
    (found,) = block.products([Weighting(*map(backend, (columns, weights, used)))])
    origin, *found = map(to_host, found)
    x = np.nan_to_num(X - origin) * used[:, None]
    sums = x.T @ columns, weights @ x**2, weights @ x**3, np.isnan(X[used]).sum(0), (x != 0).sum(0)
    for ours, theirs in zip(found, sums, strict=True):
        assert_allclose(ours, theirs, atol=1e-10)


@pytest.mark.parametrize(("count_A1", "missing"), [(True, 0.02), (False, 0)])
def test_screens_equal_those_of_the_unpacked_calls(
    backend, write_bed, limit_work_space, count_A1, missing
):
    limit_work_space(20_000)
    X, rng = genotypes(203, 40, missing), np.random.default_rng(1)
    numbers = np.nan_to_num(X[:, 0]) + rng.normal(size=203)
    y = np.where(rng.random(203) < 0.1, np.nan, numbers > 1)
    bed, strata = write_bed(X, count_A1), rng.integers(0, 3, 203)
    for options in (
        {},
        {"missing": "level", "method": "chi2"},
        {"strata": strata, "permutations": 19},
        {"permutations": 19, "prune": 0.5},
        {"categorical": False, "bins": 2},
        {"method": "correlation"},
        {"method": "kolmogorov"},
    ):
        check_screen(bed, X, y, backend.device, **options)
    check_tables(bed, X, y, backend.device, names=bed.sid)


@pytest.mark.parametrize(("count_A1", "missing"), [(False, 0.02), (True, 0)])
def test_scans_and_fits_equal_those_of_the_unpacked_calls(backend, write_bed, count_A1, missing):
    X, rng = genotypes(1002, 30, missing), np.random.default_rng(1)
    bed, Z = write_bed(X, count_A1), rng.normal(size=(1002, 2))
    signal = np.nan_to_num(X[:, [0, 1, 5]]).sum(1) + Z[:, 0] + rng.exponential(size=1002)
    y = np.where(rng.random(1002) < 0.1, np.nan, signal)
    case = np.where(np.isnan(y), np.nan, y > np.nanquantile(y, 0.8))
    check_scans(bed, X, np.c_[y, case, rng.normal(size=1002)], backend.device, covariates=Z)
    check_scans(bed, X, y, backend.device, cov="guarded")
    check_screen_and_fit(bed, X, y, backend.device, covariates=Z)


def test_a_file_of_one_sample_after_another_is_unpacked_by_bed_reader(write_bed):
    X = genotypes(50, 13)
    bed = write_bed(X)
    by_samples = write_bed(X.T.copy()).location.read_bytes()
    bed.location.write_bytes(by_samples[:2] + b"\0" + by_samples[3:])
    check_screen(bed, X, np.arange(50) % 2)


def test_a_file_that_does_not_match_its_bim_is_refused(write_bed):
    bed = write_bed(genotypes(50, 13))
    bed.location.write_bytes(bed.location.read_bytes()[:-13])
    with pytest.raises(ValueError, match="has 159 bytes, but 50 samples and 13 SNPs take 172"):
        sf.screen(bed, np.arange(50) % 2)


def test_one_job_is_one_thread(write_bed, limit_work_space, monkeypatch):
    limit_work_space(20_000)
    X = genotypes(400, 30, 0)[:, 4:].copy()
    bed, y = write_bed(X), X[:, 5] + np.random.default_rng(0).normal(size=400)
    read, asked, started = bed_reader.open_bed.read, [], []

    def counted(*arguments, **options):
        asked.append(options.get("num_threads"))
        return read(*arguments, **options)

    monkeypatch.setattr(bed_reader.open_bed, "read", counted)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread) or 1 / 0)
    sf.screen(bed, y, prune=0.5, n_jobs=1).transform(bed)
    sf.scan(bed, y, n_jobs=1)
    sf.screen_and_fit(bed, y, n_jobs=1)
    sf.screen_and_fit(bed, y > 1, n_jobs=1)
    sf.ols(bed, y, n_jobs=1)
    assert set(asked) == {1}
    assert not started


@pytest.mark.parametrize("kind", [str, int])
@pytest.mark.parametrize("call", [sf.screen, sf.scan, sf.ols, sf.screen_and_fit])
def test_an_index_of_the_sample_ids_must_be_in_their_order(write_bed, call, kind):
    X, ids = genotypes(60, 8, 0)[:, 4:].copy(), np.arange(1000, 1060)
    bed = write_bed(X, iid=ids.astype(str))
    y = pd.Series(X[:, 1] + np.random.default_rng(0).normal(size=60), ids.astype(kind))
    with pytest.raises(ValueError, match=r"not in their order.*y\.reindex\(X\.iid\)"):
        call(bed, y[::-1])
    for paired in (y, y.reset_index(drop=True), y.set_axis(np.arange(60)[::-1])):
        assert_array_equal(call(bed, paired).pvalue, call(bed, y.to_numpy()).pvalue)


def test_slips_with_files_and_ids_are_named(write_bed):
    bed, y = write_bed(genotypes(50, 8)), pd.Series(np.arange(50) % 2)
    for X, given, options, message in [
        (str(bed.location), y, {}, r"open_bed\(path\)"),
        (bed.location, y, {}, r"open_bed\(path\)"),
        ([bed, bed], y, {}, "lists 2 .bed files.*a call for each"),
        (bed, y.reindex(bed.iid), {"covariates": [None] * 50}, "y is missing in every.*dtype=str"),
        (bed, y[:45], {}, "50 rows but y has 45.*reindex"),
        (bed, y[:8], {}, "50 rows but y has 8.*transpose"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            sf.scan(X, given, **options)
    with pytest.warns(sf.ScreenfitWarning, match="PLINK's codes.*replace 0 with NaN"):
        sf.scan(bed, np.arange(50) % 3)
    with pytest.warns(sf.ScreenfitWarning, match="PLINK's codes"):
        sf.screen_and_fit(bed, np.arange(50) % 3, categorical_y=False)
    assert sf.scan(bed, y, names=pd.DataFrame({"id": [*"abcdefgh"]})).names[2] == "c"


def study_with_peaks(write_bed, count_A1=True):
    """SNPs 20 kb apart on three chromosomes. Each of three causes has near copies around it."""
    rng = np.random.default_rng(0)
    X, causes = rng.binomial(2, 0.3, (600, 300)).astype(float), [30, 94, 105]
    for cause in causes:
        for step in (-5, -3, -1, 2, 4):
            X[:, cause + step] = np.where(rng.random(600) < 0.85, X[:, cause], X[:, cause + step])
    loci = {
        "chromosome": np.repeat(["1", "2", "X"], 100),
        "bp_position": np.tile(np.arange(1, 101) * 20_000, 3),
        "allele_1": rng.choice(["A", "G"], 300),
        "allele_2": rng.choice(["C", "TTA"], 300),
    }
    bed = write_bed(X, count_A1, sid=[f"rs{at}" for at in range(300)], **loci)
    return bed, X[:, causes].sum(1) + rng.normal(size=600), loci


@pytest.mark.parametrize("count_A1", [True, False])
def test_frames_say_where_each_snp_lies_and_which_allele_is_counted(write_bed, count_A1):
    bed, y, loci = study_with_peaks(write_bed, count_A1)
    alleles = ["counted_allele", "other_allele"][:: 1 if count_A1 else -1]
    for result in (
        sf.screen(bed, y),
        sf.screen(bed, y, top=7),
        sf.scan(bed, np.c_[y, -y]),
        sf.scan_hits(bed, y, top=7),
        sf.screen_and_fit(bed, y),
    ):
        frame = pickle.loads(pickle.dumps(result)).to_frame()
        at = frame["feature"].str[2:].astype(int)
        for column, known in zip(
            ["chromosome", "bp_position", *alleles], loci.values(), strict=True
        ):
            assert frame[column].tolist() == known[at].tolist()


def test_a_result_keeps_its_names_when_the_files_are_rewritten(write_bed):
    bed, y, _ = study_with_peaks(write_bed)
    result = sf.screen(bed_reader.open_bed(bed.location), y)
    bed_reader.to_bed(bed.location, np.zeros((5, 300)))
    assert result.to_frame().set_index("feature").chromosome["rs299"] == "X"


def test_properties_that_open_bed_skips_are_left_out(write_bed):
    bed, y, _ = study_with_peaks(write_bed)
    bed = bed_reader.open_bed(bed.location, properties={"sid": None, "allele_2": None})
    frame = sf.scan(bed, y).to_frame()
    assert frame.columns[:5].tolist() == [
        "feature",
        "chromosome",
        "bp_position",
        "counted_allele",
        "coef",
    ]
    assert frame["feature"][3] == "x3"


@pytest.mark.parametrize("call", [sf.scan, sf.screen])
def test_the_manhattan_plot_lays_out_chromosomes_and_names_each_peak_once(write_bed, call):
    figure = pytest.importorskip("matplotlib.figure").Figure((24, 3))
    bed, y, _ = study_with_peaks(write_bed)
    ax = call(bed, y).plot("manhattan", label=10, ax=figure.subplots())
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["1", "2", "X"]
    assert {text.get_text() for text in ax.texts} == {"rs30", "rs94", "rs105"}


def test_the_manhattan_plot_of_one_chromosome_is_in_base_pairs(write_bed):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    X, places = genotypes(50, 8, 0), np.arange(1, 9) ** 2 * 1000
    bed = write_bed(X, chromosome=["7"] * 8, bp_position=places)
    ax = sf.scan(bed, np.random.default_rng(0).normal(size=50)).plot(ax=figure.subplots())
    assert ax.get_xlabel() == "position"
    assert ax.lines[0].get_xdata().tolist() == places[X.std(axis=0) > 0].tolist()


def test_a_frame_of_pairs_says_where_both_snps_lie(write_bed):
    bed, y, loci = study_with_peaks(write_bed)
    frame = sf.screen_pairs(bed, y > np.median(y), top=5).to_frame()
    for side in ("first", "second"):
        at = frame[side].str[2:].astype(int)
        for column in ("chromosome", "bp_position"):
            assert frame[f"{side}_{column}"].tolist() == loci[column][at].tolist()
