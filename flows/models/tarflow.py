"""TarFlow."""

from flax import nnx

from flows.bases import Normal
from flows.bijectors import Patchify, Stack, TokenAutoregressive
from flows.conditioning import Conditioning
from flows.errors import InputError, check_positive
from flows.flow import Flow
from flows.models.parts import check_image_shape, elementwise_map, image_flow
from flows.nets import Transformer
from flows.registry import register


@register
def tarflow(
    shape: tuple[int, ...],
    *,
    patch_size: int = 4,
    width: int = 64,
    blocks: int = 4,
    layers: int = 2,
    head_size: int = 64,
    expansion: int = 4,
    norm: str = "layer",
    qk_norm: bool = False,
    rotary: bool = False,
    swiglu: bool = False,
    prefix_tokens: int = 0,
    elementwise: str = "affine",
    scale_bound: float | None = None,
    bins: int = 8,
    spline_bound: float = 3.0,
    num_classes: int = 0,
    cond_size: int = 0,
    label_dropout: float = 0.1,
    bits: int = 8,
    noise_std: float | None = None,
    logit: float | None = None,
    dtype: str = "float32",
    remat: bool = False,
    scan: bool | None = None,
    rngs: nnx.Rngs,
) -> Flow:
    """Autoregressive blocks over image patches, in alternating order (arXiv:2412.06329).

    Args:
        shape: (height, width, channels). Latents are (tokens, values per patch).
        width, layers, head_size, expansion: the size of each block's transformer.
        elementwise: "affine", "spline", or "additive" for the volume-preserving variant, whose
            base tracks the variance of the latents.

    The other arguments are common to the builders; see `flows.models`.
    """
    check_image_shape(shape)
    check_positive(blocks=blocks)
    patchify = Patchify(shape, patch_size)
    tokens, size = patchify.latent_shape
    if tokens < 2:
        raise InputError(f"patch_size {patch_size} leaves one patch; TarFlow needs two or more.")
    conditioning = Conditioning(num_classes, cond_size, label_dropout)
    mapping = elementwise_map(
        elementwise, scale_bound=scale_bound, bins=bins, spline_bound=spline_bound
    )

    def block(index: int) -> TokenAutoregressive:
        net = Transformer(
            size,
            mapping.num_params * size,
            tokens=tokens,
            width=width,
            layers=layers,
            causal=True,
            head_size=head_size,
            expansion=expansion,
            norm=norm,
            qk_norm=qk_norm,
            rotary_grid=patchify.grid if rotary else None,
            swiglu=swiglu,
            prefix_tokens=prefix_tokens,
            conditioning=conditioning,
            dtype=dtype,
            remat=remat,
            rngs=rngs,
        )
        return TokenAutoregressive(mapping, net, reverse=index % 2 == 1)

    return image_flow(
        shape,
        [patchify, Stack(map(block, range(blocks)), scan=scan)],
        Normal((tokens, size), track_variance=elementwise == "additive"),
        conditioning=conditioning,
        bits=bits,
        noise_std=noise_std,
        logit=logit,
    )
