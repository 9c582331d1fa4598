"""Screen features, then fit and test linear models, on NumPy or CuPy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that importing the package costs nothing.
_HOMES = {
    "Coefficients": "_ols.result",
    "compare": "_ols.compare",
    "FitStatus": "_linear.estimates",
    "FTest": "_ols.hypotheses",
    "logit": "_ols.logit",
    "LogitResult": "_ols.logit",
    "ols": "_ols.api",
    "OLSResult": "_ols.result",
    "Prediction": "_ols.predict",
    "screen": "_screen.api",
    "ScreenHits": "_screen.result",
    "ScreenResult": "_screen.result",
    "count_tables": "_screen.count_tables",
    "CountTables": "_screen.count_tables",
    "screen_pairs": "_screen.pairs.api",
    "PairHits": "_screen.pairs.result",
    "markers": "_screen.markers",
    "MarkerHits": "_screen.markers",
    "scan": "_scan.api",
    "scan_hits": "_scan.api",
    "ScanHits": "_scan.result",
    "ScanResult": "_scan.result",
    "screen_and_fit": "_workflows.screen_and_fit",
    "ScreenFitResult": "_workflows.result",
    "Screener": "_workflows.selector",
    "selection_metrics": "_workflows.simulation",
    "simulate": "_workflows.simulation",
    "ScreenfitWarning": "_data.checks",
}

if TYPE_CHECKING:
    from ._data.checks import ScreenfitWarning as ScreenfitWarning
    from ._linear.estimates import FitStatus as FitStatus
    from ._ols.api import ols as ols
    from ._ols.compare import compare as compare
    from ._ols.hypotheses import FTest as FTest
    from ._ols.logit import LogitResult as LogitResult
    from ._ols.logit import logit as logit
    from ._ols.predict import Prediction as Prediction
    from ._ols.result import Coefficients as Coefficients
    from ._ols.result import OLSResult as OLSResult
    from ._scan.api import scan as scan
    from ._scan.api import scan_hits as scan_hits
    from ._scan.result import ScanHits as ScanHits
    from ._scan.result import ScanResult as ScanResult
    from ._screen.api import screen as screen
    from ._screen.count_tables import CountTables as CountTables
    from ._screen.count_tables import count_tables as count_tables
    from ._screen.markers import MarkerHits as MarkerHits
    from ._screen.markers import markers as markers
    from ._screen.pairs.api import screen_pairs as screen_pairs
    from ._screen.pairs.result import PairHits as PairHits
    from ._screen.result import ScreenHits as ScreenHits
    from ._screen.result import ScreenResult as ScreenResult
    from ._workflows.result import ScreenFitResult as ScreenFitResult
    from ._workflows.screen_and_fit import screen_and_fit as screen_and_fit
    from ._workflows.selector import Screener as Screener
    from ._workflows.simulation import selection_metrics as selection_metrics
    from ._workflows.simulation import simulate as simulate

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'screenfit' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted(_HOMES)
