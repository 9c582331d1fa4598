"""Screen features, then fit and test linear models, on NumPy or CuPy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that importing the package costs nothing.
_HOMES = {
    "compare": "_regression.compare",
    "FitStatus": "_regression.estimates",
    "FTest": "_regression.hypotheses",
    "ols": "_regression.ols",
    "OLSResult": "_regression.result",
    "Prediction": "_regression.predict",
    "screen": "_screening.screen",
    "ScreenHits": "_screening.hits",
    "ScreenResult": "_screening.result",
    "count_tables": "_screening.count_tables",
    "CountTables": "_screening.count_tables",
    "scan": "_regression.scan",
    "scan_hits": "_regression.scan",
    "ScanHits": "_regression.scan_result",
    "ScanResult": "_regression.scan_result",
    "screen_and_fit": "_workflows.screen_and_fit",
    "ScreenFitResult": "_workflows.result",
    "Screener": "_workflows.selector",
    "selection_metrics": "_workflows.simulation",
    "simulate": "_workflows.simulation",
    "ScreenfitWarning": "_input.checks",
}

if TYPE_CHECKING:
    from ._input.checks import ScreenfitWarning as ScreenfitWarning
    from ._regression.compare import compare as compare
    from ._regression.estimates import FitStatus as FitStatus
    from ._regression.hypotheses import FTest as FTest
    from ._regression.ols import ols as ols
    from ._regression.predict import Prediction as Prediction
    from ._regression.result import OLSResult as OLSResult
    from ._regression.scan import scan as scan
    from ._regression.scan import scan_hits as scan_hits
    from ._regression.scan_result import ScanHits as ScanHits
    from ._regression.scan_result import ScanResult as ScanResult
    from ._screening.count_tables import CountTables as CountTables
    from ._screening.count_tables import count_tables as count_tables
    from ._screening.hits import ScreenHits as ScreenHits
    from ._screening.result import ScreenResult as ScreenResult
    from ._screening.screen import screen as screen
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
