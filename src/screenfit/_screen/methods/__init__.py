"""The screening methods. Each is one subclass of `Method`, listed here under its name."""

from .correlation import Correlation
from .kolmogorov import Kolmogorov
from .method import Method
from .tables import InformationGain, LikelihoodRatio, Pearson

METHODS: dict[str, Method] = {
    method.name: method
    for method in (LikelihoodRatio(), Pearson(), InformationGain(), Kolmogorov(), Correlation())
}
