"""Builders of whole models, and the argument groups and functions to write your own.

A builder takes the shape of one example first, and the rest by keyword. `help` lists them all.
"""

from flows.core.builders import ArgumentGroup, only, without
from flows.models.building import image_flow, vector_flow
from flows.models.multiscale.cinc import cinc
from flows.models.multiscale.finc import finc
from flows.models.multiscale.glow import glow
from flows.models.multiscale.nanoflow import nanoflow
from flows.models.multiscale.realnvp import realnvp
from flows.models.options import (
    Conditions,
    Execution,
    ImageInput,
    Labels,
    MapChoice,
    TransformerSize,
)
from flows.models.physics.cluster import cluster
from flows.models.physics.dgfs import dgfs
from flows.models.physics.liquid import liquid
from flows.models.physics.molecule import smooth_molecule, tarflow_molecule
from flows.models.physics.rigid import rigid
from flows.models.physics.smooth import smooth
from flows.models.physics.sphere import sphere
from flows.models.simulation.posterior import likelihood, posterior
from flows.models.transformer.autoencoder import autoencoder
from flows.models.transformer.biflow import biflow
from flows.models.transformer.denoiser import Denoising
from flows.models.transformer.flow_matching import flow_matching
from flows.models.transformer.flowback import flowback
from flows.models.transformer.itarflow import itarflow
from flows.models.transformer.jet import jet
from flows.models.transformer.jetformer.builder import jetformer
from flows.models.transformer.ntm import ntm
from flows.models.transformer.pixel_autoregressive import pixel_autoregressive
from flows.models.transformer.pixel_flow import pixel_flow
from flows.models.transformer.pyramid import pyramid
from flows.models.transformer.sequence.builder import sequence
from flows.models.transformer.simflow import simflow
from flows.models.transformer.starflow import starflow
from flows.models.transformer.tarflow import Locality, tarflow, token_block
from flows.models.vector.cnf import cnf
from flows.models.vector.column_tarflow import column_tarflow
from flows.models.vector.ebflow import ebflow
from flows.models.vector.maf import maf
from flows.models.vector.nsf import nsf
from flows.models.vector.sampler import sampler
from flows.tables.models.fair.builder import fair
from flows.tables.models.table import table

__all__ = ["biflow", "flowback", "jet", "jetformer", "simflow", "starflow", "tarflow"]
__all__ += ["flow_matching", "itarflow", "ntm", "pixel_autoregressive", "pixel_flow", "pyramid"]
__all__ += ["autoencoder", "cinc", "finc", "glow", "nanoflow", "realnvp"]
__all__ += ["cnf", "dgfs", "ebflow", "fair", "liquid", "maf", "nsf", "rigid", "smooth", "table"]
__all__ += ["column_tarflow", "likelihood", "posterior", "sampler", "sequence", "sphere"]
__all__ += ["cluster", "smooth_molecule", "tarflow_molecule"]
# These are for writing a builder.
__all__ += ["ArgumentGroup", "Execution", "ImageInput", "Labels", "MapChoice", "TransformerSize"]
__all__ += ["Conditions", "image_flow", "only", "vector_flow", "without"]
__all__ += ["Denoising", "Locality", "token_block"]
