# `make api` writes this file from the builders' signatures.
# fmt: off
# ruff: noqa
from flax.nnx import Rngs
from flows.bijectors.maps import Map
from flows.core.builders import ArgumentGroup as ArgumentGroup
from flows.core.builders import only as only
from flows.core.builders import without as without
from flows.core.flow import Flow
from flows.models.building import image_flow as image_flow
from flows.models.building import vector_flow as vector_flow
from flows.models.options import Conditions as Conditions
from flows.models.options import Execution as Execution
from flows.models.options import ImageInput as ImageInput
from flows.models.options import Labels as Labels
from flows.models.options import MapChoice as MapChoice
from flows.models.options import TransformerSize as TransformerSize
from flows.models.physics.dgfs import DiffusionSampler
from flows.models.physics.liquid import Liquid
from flows.models.physics.molecule import MoleculeFlow
from flows.models.simulation.embedding import Network
from flows.models.simulation.flow import Likelihood
from flows.models.simulation.flow import SimulatorFlow
from flows.models.transformer.autoencoder import Autoencoder
from flows.models.transformer.biflow import BiFlow
from flows.models.transformer.denoiser import Denoising as Denoising
from flows.models.transformer.flow_matching import MatchedFlow
from flows.models.transformer.flowback import AlignedFlow
from flows.models.transformer.itarflow import NoiseLevelFlow
from flows.models.transformer.jetformer.model import JetFormer
from flows.models.transformer.latent_flow import LatentFlow
from flows.models.transformer.ntm import TrajectoryModel
from flows.models.transformer.sequence.model import SequenceFlow
from flows.models.transformer.tarflow import Locality as Locality
from flows.models.transformer.tarflow import token_block as token_block
from flows.models.vector.ebflow import EBFlow
from flows.tables.models.fair.builder import fair as fair
from flows.tables.models.table import table as table
from typing import Any

def autoencoder(
    shape: tuple[int, ...], *, factor: int = 4, latent_channels: int = 4, width: int = 64,
    layers: int = 2, noise_std: float = 0.1, bits: int | None = 8, dtype: str = 'float32',
    rngs: Rngs,
) -> Autoencoder: ...
def biflow(
    shape: tuple[int, ...], *, teacher: Any = None, layers: int = 1, width: int = 64,
    head_size: int = 64, expansion: int = 4, norm: str = 'rms', qk_norm: bool = False,
    rotary: bool = True, swiglu: bool = True, prefix_tokens: int = 0, alignment_weight: float = 1.0,
    adaptive: float = 0.5, perceptual_weight: float | None = None, early_features: bool = True,
    exact_blocks: int | None = None, bits: int | None = 8, dtype: str = 'float32',
    remat: bool = False, rngs: Rngs,
) -> BiFlow: ...
def cinc(
    shape: tuple[int, ...], *, levels: int = 2, blocks: int = 6, width: int = 48, layers: int = 2,
    elementwise: str | Map = 'affine', scale_bound: float | None = 2.0, bins: int = 8,
    spline_bound: float = 3.0, num_classes: int = 0, cond_size: int = 0, label_dropout: float = 0.0,
    cond_dropout: float = 0.0, bits: int | None = 8, noise_std: float | None = None,
    logit: float | None = None, dequantiser_width: int = 0, dtype: str = 'float32',
    remat: bool = False, scan: bool | None = None, reversible: bool = False, kernel_size: int = 3,
    kernel_bound: float | None = 1.0, rngs: Rngs,
) -> Flow: ...
def cluster(
    shape: tuple[int, ...], *, width: int = 48, channels: int = 12, bumps: int = 24,
    tolerance: float = 0.0001, rngs: Rngs,
) -> Flow: ...
def cnf(
    shape: tuple[int, ...], *, hidden: tuple[int, ...] = (64, 64), layers: int = 1,
    activation: str = 'silu', tolerance: float = 1e-05, max_steps: int = 512,
    adjoint: str = 'checkpointed', estimate_trace: bool = True, fixed_steps: int | None = None,
    standardize: bool = True,
    bounds: tuple[float | tuple[float | None, ...] | None, ...] | None = None,
    periodic: tuple[int, ...] = (), num_classes: int = 0, cond_size: int = 0,
    label_dropout: float = 0.0, cond_dropout: float = 0.0, rngs: Rngs,
) -> Flow: ...
def column_tarflow(
    shape: tuple[int, ...], *, blocks: int = 1, layers: int = 2, lags: int = 0,
    base: str = 'logistic', width: int = 64, head_size: int = 64, expansion: int = 2,
    norm: str = 'layer', qk_norm: bool = False, rotary: bool = False, swiglu: bool = False,
    elementwise: str | Map = 'mixture', scale_bound: float | None = 3.0, bins: int = 4,
    spline_bound: float = 3.0,
    bounds: tuple[float | tuple[float | None, ...] | None, ...] | None = None,
    periodic: tuple[int, ...] = (), num_classes: int = 0, cond_size: int = 0,
    label_dropout: float = 0.0, cond_dropout: float = 0.0, dtype: str = 'float32',
    remat: bool = False, scan: bool | None = None, rngs: Rngs,
) -> Flow: ...
def dgfs(
    shape: tuple[int, ...], *, target: Any = None, path_steps: int = 32, variance: float = 1.0,
    hidden: tuple[int, ...] = (64, 64), loss: str = 'subtrajectory', growth: float = 2.0,
    exploration: float = 0.0, rngs: Rngs,
) -> DiffusionSampler: ...
def ebflow(
    shape: tuple[int, ...], *, layers: int = 2, leak: float = 0.6, loss: str = 'sliced',
    loss_scale: float = 0.1, energy_weight: float | None = None, whiten: bool | None = None,
    whitening: str = 'covariance', standardize: bool = True, bits: int | None = 8,
    logit: float | None = 1e-06, rngs: Rngs,
) -> EBFlow: ...
def finc(
    shape: tuple[int, ...], *, levels: int = 2, blocks: int = 8, width: int = 64, layers: int = 2,
    elementwise: str | Map = 'affine', scale_bound: float | None = 2.0, bins: int = 8,
    spline_bound: float = 3.0, num_classes: int = 0, cond_size: int = 0, label_dropout: float = 0.0,
    cond_dropout: float = 0.0, bits: int | None = 8, noise_std: float | None = None,
    logit: float | None = None, dequantiser_width: int = 0, dtype: str = 'float32',
    remat: bool = False, scan: bool | None = None, reversible: bool = False, kernel_size: int = 3,
    kernel_bound: float | None = 1.0, rngs: Rngs,
) -> Flow: ...
def flow_matching(
    shape: tuple[int, ...], *, patch_size: int | tuple[int, int] = 4, layers: int = 4,
    conv_width: int = 32, width: int = 64, head_size: int = 32, expansion: int = 4,
    norm: str = 'layer', qk_norm: bool = False, rotary: bool = False, swiglu: bool = False,
    teacher: Any = None, published_coupling: bool = True, times: str = 'logit_normal',
    sampling_steps: int = 16, estimate_trace: bool = True, tolerance: float = 0.0001,
    num_classes: int = 0, cond_size: int = 0, label_dropout: float = 0.1, cond_dropout: float = 0.0,
    cond_shape: tuple[int, ...] | None = None, bits: int | None = 8, dtype: str = 'float32',
    remat: bool = False, rngs: Rngs,
) -> MatchedFlow: ...
def flowback(
    shape: tuple[int, ...], *, features: Any = None, feature_resolution: int = 224,
    alignment: str = 'reverse', alignment_weight: float = 1.0, aligned_blocks: int = 2,
    aligned_layer: int = 1, aligned_patch: str = 'predicts', centre_features: bool = True,
    projector_width: int = 64, patch_size: int | tuple[int, int] = 4, blocks: int = 4,
    layers: int = 2, order: str = 'raster', width: int = 64, head_size: int = 64,
    expansion: int = 4, norm: str = 'layer', qk_norm: bool = False, rotary: bool = False,
    swiglu: bool = False, prefix_tokens: int = 0, attention: bool = True, neighbours: int = 0,
    within_patch: tuple[int, ...] = (), start_token: bool = False, base: str = 'normal',
    elementwise: str | Map = 'affine', scale_bound: float | None = None, bins: int = 8,
    spline_bound: float = 3.0, num_classes: int = 0, cond_size: int = 0, label_dropout: float = 0.1,
    cond_dropout: float = 0.0, bits: int | None = 8, noise_std: float | None = 0.1,
    logit: float | None = None, dequantiser_width: int = 0, dtype: str = 'float32',
    remat: bool = False, scan: bool | None = None, rngs: Rngs,
) -> AlignedFlow: ...
def glow(
    shape: tuple[int, ...], *, levels: int = 2, blocks: int = 8, width: int = 64, layers: int = 2,
    hidden_kernel_size: int = 1, head_kernel_size: int = 3, residual: bool = False,
    elementwise: str | Map = 'affine', scale_bound: float | None = 2.0, bins: int = 8,
    spline_bound: float = 3.0, num_classes: int = 0, cond_size: int = 0, label_dropout: float = 0.0,
    cond_dropout: float = 0.0, cond_shape: tuple[int, ...] | None = None, bits: int | None = 8,
    noise_std: float | None = None, logit: float | None = None, dequantiser_width: int = 0,
    dtype: str = 'float32', remat: bool = False, scan: bool | None = None, reversible: bool = False,
    rngs: Rngs,
) -> Flow: ...
def itarflow(
    shape: tuple[int, ...], *, patch_size: int | tuple[int, int] = 4,
    layers: tuple[int, ...] = (1, 1, 1, 5), order: str = 'raster', noise_std: float = 0.3,
    min_noise_std: float = 0.01, denoising_steps: int | None = None, width: int = 64,
    head_size: int = 64, expansion: int = 4, norm: str = 'layer', qk_norm: bool = False,
    rotary: bool = False, swiglu: bool = False, prefix_tokens: int = 0, attention: bool = True,
    neighbours: int = 0, start_token: bool = False, scale_bound: float | None = None,
    num_classes: int = 0, cond_size: int = 0, label_dropout: float = 0.1, cond_dropout: float = 0.0,
    bits: int | None = 8, dtype: str = 'float32', remat: bool = False, rngs: Rngs,
) -> NoiseLevelFlow: ...
def jet(
    shape: tuple[int, ...], *, patch_size: int | tuple[int, int] = 4, blocks: int = 10,
    layers: int = 1, channel_blocks: int = 4, width: int = 64, head_size: int = 64,
    expansion: int = 4, norm: str = 'layer', qk_norm: bool = False, swiglu: bool = False,
    prefix_tokens: int = 0, elementwise: str | Map = 'affine', scale_bound: float | None = 2.0,
    bins: int = 8, spline_bound: float = 3.0, num_classes: int = 0, cond_size: int = 0,
    label_dropout: float = 0.0, cond_dropout: float = 0.0, bits: int | None = 8,
    noise_std: float | None = None, logit: float | None = None, dequantiser_width: int = 0,
    dtype: str = 'float32', remat: bool = False, scan: bool | None = None, reversible: bool = False,
    rngs: Rngs,
) -> Flow: ...
def jetformer(
    shape: tuple[int, ...], *, patch_size: int | tuple[int, int] = 4, blocks: int = 4,
    flow_width: int = 64, flow_layers: int = 1, scale_bound: float | None = 3.0,
    kept_channels: int = 4, components: int = 8, layers: int = 4, width: int = 64,
    head_size: int = 64, prefix_tokens: int = 1, text_tokens: int = 0, caption_share: float = 0.25,
    caption_weight: float = 1.0, curriculum: float = 32.0, latent_noise: float = 0.0,
    num_classes: int = 0, label_dropout: float = 0.1, bits: int | None = 8,
    noise_std: float | None = 0.1, dequantiser_width: int = 0, dtype: str = 'float32',
    remat: bool = False, rngs: Rngs,
) -> JetFormer: ...
def likelihood(
    shape: tuple[int, ...], *, parameters: int = 1, low: tuple[float | None, ...] | None = None,
    high: tuple[float | None, ...] | None = None, periodic: tuple[int, ...] = (), layers: int = 4,
    hidden: tuple[int, ...] = (64, 64), bins: int = 12, spline_bound: float = 4.0, rngs: Rngs,
) -> Likelihood: ...
def liquid(
    shape: tuple[int, ...], *, target: Any = None, bumps: int = 16, reach: float = 2.5,
    tolerance: float = 1e-05, rngs: Rngs,
) -> Liquid: ...
def maf(
    shape: tuple[int, ...], *, layers: int = 5, hidden: tuple[int, ...] = (128, 128),
    activation: str = 'relu', residual: bool = False, inverse: bool = False,
    standardize: bool = True, elementwise: str | Map = 'affine', scale_bound: float | None = 3.0,
    bins: int = 8, spline_bound: float = 3.0,
    bounds: tuple[float | tuple[float | None, ...] | None, ...] | None = None,
    periodic: tuple[int, ...] = (), num_classes: int = 0, cond_size: int = 0,
    label_dropout: float = 0.0, cond_dropout: float = 0.0, dtype: str = 'float32',
    remat: bool = False, scan: bool | None = None, rngs: Rngs,
) -> Flow: ...
def nanoflow(
    shape: tuple[int, ...], *, levels: int = 2, blocks: int = 8, width: int = 32, layers: int = 2,
    hidden_kernel_size: int = 3, elementwise: str | Map = 'affine', scale_bound: float | None = 2.0,
    bins: int = 8, spline_bound: float = 3.0, num_classes: int = 0, cond_size: int = 0,
    label_dropout: float = 0.0, cond_dropout: float = 0.0, bits: int | None = 8,
    noise_std: float | None = None, logit: float | None = None, dequantiser_width: int = 0,
    dtype: str = 'float32', remat: bool = False, scan: bool | None = None, reversible: bool = False,
    embedding_size: int = 4, sharing: str = 'full', rngs: Rngs,
) -> Flow: ...
def nsf(
    shape: tuple[int, ...], *, layers: int = 5, hidden: tuple[int, ...] = (128, 128), bins: int = 8,
    spline_bound: float = 3.0, wiring: str = 'autoregressive', linear: bool = False,
    activation: str = 'relu', residual: bool = False, standardize: bool = True,
    bounds: tuple[float | tuple[float | None, ...] | None, ...] | None = None,
    periodic: tuple[int, ...] = (), num_classes: int = 0, cond_size: int = 0,
    label_dropout: float = 0.0, cond_dropout: float = 0.0, dtype: str = 'float32',
    remat: bool = False, scan: bool | None = None, reversible: bool = False, rngs: Rngs,
) -> Flow: ...
def ntm(
    shape: tuple[int, ...], *, patch_size: int | tuple[int, int] = 4, layers: int = 4,
    blocks: int = 2, block_layers: int = 1, sampling_steps: int = 4, first_level: float = 0.05,
    min_first_level: float = 0.0, width: int = 64, head_size: int = 32, expansion: int = 4,
    norm: str = 'layer', qk_norm: bool = False, rotary: bool = False, swiglu: bool = False,
    num_classes: int = 0, cond_size: int = 0, label_dropout: float = 0.1, cond_dropout: float = 0.0,
    bits: int | None = 8, dtype: str = 'float32', remat: bool = False, rngs: Rngs,
) -> TrajectoryModel: ...
def pixel_autoregressive(
    shape: tuple[int, ...], *, patch_size: int | tuple[int, int] = 1, layers: int = 2,
    width: int = 96, head_size: int = 64, expansion: int = 2, norm: str = 'layer',
    qk_norm: bool = False, rotary: bool = False, swiglu: bool = False, prefix_tokens: int = 0,
    attention: bool = False, neighbours: int = 3, within_patch: tuple[int, ...] = (48,),
    elementwise: str | Map = 'mixture', scale_bound: float | None = 3.0, bins: int = 4,
    spline_bound: float = 3.0, num_classes: int = 0, cond_size: int = 0, label_dropout: float = 0.1,
    cond_dropout: float = 0.0, bits: int | None = 8, dtype: str = 'float32', remat: bool = False,
    rngs: Rngs,
) -> Flow: ...
def pixel_flow(
    shape: tuple[int, ...], *, blocks: int = 2, layers: int = 2, later_width: int = 32,
    dequantiser_width: int = 16, width: int = 96, head_size: int = 64, expansion: int = 2,
    norm: str = 'layer', qk_norm: bool = False, rotary: bool = False, swiglu: bool = True,
    prefix_tokens: int = 0, attention: bool = False, neighbours: int = 3,
    within_patch: tuple[int, ...] = (48,), elementwise: str | Map = 'mixture',
    scale_bound: float | None = 3.0, bins: int = 4, spline_bound: float = 3.0, num_classes: int = 0,
    cond_size: int = 0, label_dropout: float = 0.1, cond_dropout: float = 0.0, bits: int | None = 8,
    dtype: str = 'float32', remat: bool = False, rngs: Rngs,
) -> Flow: ...
def posterior(
    shape: tuple[int, ...], *, observed: tuple[int, ...] = (1,),
    low: tuple[float | None, ...] | None = None, high: tuple[float | None, ...] | None = None,
    periodic: tuple[int, ...] = (), embedding: str | Network = 'mlp',
    shared_units: bool | None = None, layers: int = 4, hidden: tuple[int, ...] = (64, 64),
    bins: int = 12, spline_bound: float = 4.0, rngs: Rngs,
) -> SimulatorFlow: ...
def pyramid(
    shape: tuple[int, ...], *, levels: int | None = None, blocks: int = 1, layers: int = 2,
    width: int = 96, head_size: int = 32, expansion: int = 2, norm: str = 'layer',
    qk_norm: bool = False, rotary: bool = False, swiglu: bool = False,
    within_patch: tuple[int, ...] = (96,), detail_width: int = 64, detail_layers: int = 2,
    coarse_guidance: float = 0.25, elementwise: str | Map = 'mixture',
    scale_bound: float | None = 5.0, bins: int = 4, spline_bound: float = 3.0,
    denoiser_layers: int = 1, denoiser_attention: bool = False, denoiser_target: str = 'noise',
    num_classes: int = 0, cond_size: int = 0, label_dropout: float = 0.1, cond_dropout: float = 0.0,
    cond_shape: tuple[int, ...] | None = None, bits: int | None = 8, noise_std: float | None = 0.15,
    logit: float | None = None, dequantiser_width: int = 0, dtype: str = 'float32',
    remat: bool = False, rngs: Rngs,
) -> Flow: ...
def realnvp(
    shape: tuple[int, ...], *, levels: int = 2, blocks: int = 4, width: int = 24, layers: int = 2,
    elementwise: str | Map = 'affine', scale_bound: float | None = 2.0, bins: int = 8,
    spline_bound: float = 3.0, num_classes: int = 0, cond_size: int = 0, label_dropout: float = 0.0,
    cond_dropout: float = 0.0, bits: int | None = 8, noise_std: float | None = None,
    logit: float | None = None, dequantiser_width: int = 0, dtype: str = 'float32',
    remat: bool = False, scan: bool | None = None, reversible: bool = False,
    activation: str = 'relu', rngs: Rngs,
) -> Flow: ...
def rigid(
    shape: tuple[int, ...], *, blocks: int = 4, layers: int = 1, twists: int = 0, width: int = 32,
    head_size: int = 16, elementwise: str | Map = 'affine', rngs: Rngs,
) -> Flow: ...
def sampler(
    shape: tuple[int, ...], *, layers: int = 4, hidden: tuple[int, ...] = (64, 64),
    straighten: bool = False, low: tuple[float | None, ...] | None = None,
    high: tuple[float | None, ...] | None = None, periodic: tuple[int, ...] = (), bins: int = 12,
    spline_bound: float = 4.0, rngs: Rngs,
) -> Flow: ...
def sequence(
    shape: tuple[int, ...], *, patch_size: int | tuple[int, int] = 4,
    frame_blocks: int | None = None, layers: int = 2, lags: int | None = None,
    memory: int | None = None, period: int | None = None, noise_std: float | None = None,
    base: str = 'logistic', columns: tuple[str, ...] = (), time_step: float | None = None,
    width: int = 64, head_size: int = 64, expansion: int = 2, norm: str = 'layer',
    qk_norm: bool = False, rotary: bool = False, swiglu: bool = False, prefix_tokens: int = 0,
    attention: bool = True, neighbours: int = 1, within_patch: tuple[int, ...] = (64,),
    elementwise: str | Map = 'mixture', scale_bound: float | None = 3.0, bins: int = 3,
    spline_bound: float = 3.0, num_classes: int = 0, cond_size: int = 0, label_dropout: float = 0.0,
    cond_dropout: float = 0.0, dtype: str = 'float32', remat: bool = False, rngs: Rngs,
) -> SequenceFlow: ...
def simflow(
    shape: tuple[int, ...], *, factor: int = 4, latent_channels: int = 4, coder_width: int = 64,
    coder_layers: int = 2, noise_std: float = 0.5, learned_variance: bool = False,
    autoencoder: Any = None, reconstruction_weight: float = 50.0,
    perceptual_weight: float | None = None, patch_size: int | tuple[int, int] = 1,
    layers: tuple[int, ...] = (1, 1, 4), width: int = 64, head_size: int = 64, rotary: bool = True,
    swiglu: bool = False, prefix_tokens: int = 1, features: Any = None,
    feature_resolution: int = 224, alignment: str = 'forward', alignment_weight: float = 0.1,
    aligned_blocks: int = 1, aligned_layer: int = 1, aligned_patch: str = 'predicts',
    centre_features: bool = False, projector_width: int = 64, num_classes: int = 0,
    cond_size: int = 0, label_dropout: float = 0.1, cond_dropout: float = 0.0, bits: int | None = 8,
    dtype: str = 'float32', remat: bool = False, rngs: Rngs,
) -> LatentFlow: ...
def smooth(
    shape: tuple[int, ...], *, low: float = 0.0, high: float = 1.0, periodic: bool = False,
    layers: int = 4, bins: int = 8, hidden: tuple[int, ...] = (64, 64), elementwise: str = 'smooth',
    rngs: Rngs,
) -> Flow: ...
def smooth_molecule(
    shape: tuple[int, ...], *, target: Any = None, layers: int = 6, bins: int = 8,
    hidden: tuple[int, ...] = (64, 64), stiff_layers: int = 2,
    stiff_hidden: tuple[int, ...] = (192, 192), elementwise: str = 'smooth',
    force_weight: float = 0.0001, rngs: Rngs,
) -> MoleculeFlow: ...
def sphere(
    shape: tuple[int, ...], *, layers: int = 3, bins: int = 12, hidden: tuple[int, ...] = (64, 64),
    num_classes: int = 0, cond_size: int = 0, label_dropout: float = 0.0, cond_dropout: float = 0.0,
    rngs: Rngs,
) -> Flow: ...
def starflow(
    shape: tuple[int, ...], *, patch_size: int | tuple[int, int] = 4,
    layers: tuple[int, ...] = (1, 1, 1, 5), order: str = 'raster', width: int = 64,
    head_size: int = 64, expansion: int = 4, norm: str = 'rms', qk_norm: bool = False,
    rotary: bool = True, swiglu: bool = False, prefix_tokens: int = 1,
    state_penalty: float = 0.0001, autoencoder: Any = None, pretrained_autoencoder: Any = None,
    tune_decoder: bool = False, text_encoder: Any = None, text_tokens: int = 32,
    denoiser_layers: int = 0, denoiser_attention: bool = True, denoiser_target: str = 'noise',
    num_classes: int = 0, cond_size: int = 0, label_dropout: float = 0.1, cond_dropout: float = 0.0,
    bits: int | None = 8, noise_std: float | None = 0.1, dequantiser_width: int = 0,
    dtype: str = 'float32', remat: bool = False, rngs: Rngs,
) -> Flow | LatentFlow: ...
def tarflow(
    shape: tuple[int, ...], *, patch_size: int | tuple[int, int] = 4, blocks: int = 4,
    layers: int = 2, order: str = 'raster', width: int = 64, head_size: int = 64,
    expansion: int = 4, norm: str = 'layer', qk_norm: bool = False, rotary: bool = False,
    swiglu: bool = False, prefix_tokens: int = 0, attention: bool = True, neighbours: int = 0,
    within_patch: tuple[int, ...] = (), start_token: bool = False, base: str = 'normal',
    elementwise: str | Map = 'affine', scale_bound: float | None = None, bins: int = 8,
    spline_bound: float = 3.0, denoiser_layers: int = 0, denoiser_attention: bool = True,
    denoiser_target: str = 'noise', num_classes: int = 0, cond_size: int = 0,
    label_dropout: float = 0.1, cond_dropout: float = 0.0,
    cond_shape: tuple[int, ...] | None = None, bits: int | None = 8, noise_std: float | None = None,
    logit: float | None = None, dequantiser_width: int = 0, dtype: str = 'float32',
    remat: bool = False, scan: bool | None = None, rngs: Rngs,
) -> Flow: ...
def tarflow_molecule(
    shape: tuple[int, ...], *, target: Any = None, blocks: int = 4, layers: int = 2,
    within_atom: tuple[int, ...] = (64,), width: int = 64, head_size: int = 32, expansion: int = 4,
    norm: str = 'layer', qk_norm: bool = False, rotary: bool = False, swiglu: bool = False,
    scale_bound: float | None = 5.0, dtype: str = 'float32', remat: bool = False,
    scan: bool | None = None, rngs: Rngs,
) -> MoleculeFlow: ...
