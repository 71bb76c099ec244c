"""Measurements of a trained model. Each task returns the dict that `flows-eval` prints."""

from flows.evaluation.comparison import compare
from flows.evaluation.estimates import reweight
from flows.evaluation.forecasting import forecast
from flows.evaluation.inpainting import inpaint
from flows.evaluation.interpolation import interpolate
from flows.evaluation.molecule_figures import molecule
from flows.evaluation.outlier_scores import outliers
from flows.evaluation.prediction import caption, classify
from flows.evaluation.sample_quality import quality
from flows.evaluation.sampling import sample
from flows.evaluation.scoring import likelihood, log_probs
from flows.evaluation.stored_quality import quality_of_samples, statistics
from flows.evaluation.tasks import Result, register
from flows.tables.tasks.fairness import fairness
from flows.tables.tasks.imputation import impute

__all__ = [
    "Result",
    "caption",
    "classify",
    "compare",
    "fairness",
    "forecast",
    "impute",
    "inpaint",
    "interpolate",
    "likelihood",
    "log_probs",
    "molecule",
    "outliers",
    "quality",
    "quality_of_samples",
    "register",
    "reweight",
    "sample",
    "statistics",
]
