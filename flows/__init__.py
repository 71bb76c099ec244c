"""Normalizing flows in JAX."""

from flows.backend import flax_on_new_jax  # noqa: F401

# isort: split
from flows import (
    bases,
    bijectors,
    evaluation,
    models,
    molecules,
    nets,
    objectives,
    plots,
    pretrained,
    targets,
    testing,
    training,
)
from flows.backend.runtime import setup
from flows.core.builders import register
from flows.core.conditioning import Conditioning
from flows.core.context import Context
from flows.core.flow import Flow
from flows.core.model import Model
from flows.core.noise import Noise
from flows.errors import InputError, RunError
from flows.evaluation.annealing import Annealed
from flows.evaluation.draws import Draws
from flows.evaluation.posterior_ranks import Calibration, calibration
from flows.evaluation.reweighting import Estimate, ModeCheck, Reweighted
from flows.exporting import export
from flows.inference.annealing import anneal
from flows.inference.black_box import BlackBox
from flows.inference.posterior_training import fit_posterior
from flows.inference.reweighting import reweight
from flows.inference.rounds import Rounds, fit_rounds
from flows.inference.sampler_training import fit_sampler
from flows.inference.simulator import Simulator
from flows.inference.trials import fit_likelihood, posterior_of_trials
from flows.models.transformer.imported.kinds import import_checkpoint
from flows.models.transformer.latent_flow import LatentFlow
from flows.nets.attention_choice import attention_backend
from flows.storage.models import load, open_part, save
from flows.tables.models.any_order.model import AnyOrderTable
from flows.tables.models.table_flow import TableFlow
from flows.training.fine_tuning import init_from
from flows.training.fit import fit, initialize
from flows.training.optimizer import adamw, muon

__all__ = [
    "Annealed",
    "AnyOrderTable",
    "BlackBox",
    "Calibration",
    "Conditioning",
    "Context",
    "Draws",
    "Estimate",
    "Flow",
    "InputError",
    "LatentFlow",
    "ModeCheck",
    "Model",
    "Noise",
    "Reweighted",
    "Rounds",
    "RunError",
    "Simulator",
    "TableFlow",
    "adamw",
    "anneal",
    "attention_backend",
    "bases",
    "bijectors",
    "calibration",
    "evaluation",
    "export",
    "fit",
    "fit_likelihood",
    "fit_posterior",
    "fit_rounds",
    "fit_sampler",
    "import_checkpoint",
    "init_from",
    "initialize",
    "load",
    "models",
    "molecules",
    "muon",
    "nets",
    "objectives",
    "open_part",
    "plots",
    "posterior_of_trials",
    "pretrained",
    "register",
    "reweight",
    "save",
    "setup",
    "targets",
    "testing",
    "training",
]
