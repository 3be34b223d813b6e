"""Finds directions in W: `[count, num_ws, w_dim]` offsets, which an edit scales and adds to a latent."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aliasfree.conditioning import Label
from aliasfree.generation import sample_ws
from aliasfree.networks import Generator
from dnnlib.errors import UserError

SAMPLE_COUNT = 10_000


def compute_covariance(ws: Tensor) -> Tensor:
    return ws.double().T.cov().reshape(ws.shape[1], -1)


def compute_pca_directions(G: Generator, label: Label) -> Tensor:
    """The principal components of W (Härkönen et al. 2020), strongest first and one standard deviation long."""
    covariance = compute_covariance(sample_ws(G, label, SAMPLE_COUNT).cpu())
    return _compute_eigenvectors(G, covariance, covariance)


def compute_sefa_directions(G: Generator, label: Label, styles: list[int] | None = None) -> Tensor:
    """The directions that change the layers' styles most (Shen and Zhou 2021), one standard deviation long."""
    indices = G.synthesis.get_style_indices()
    weights = [
        module.get_parameter("affine.weight").detach().cpu()
        for name, module in G.synthesis.named_modules()
        if name != "input" and name in indices and (styles is None or indices[name] in styles)
    ]
    if not weights:
        raise UserError("SeFa needs a modulated layer, and there is none in this generator's `styles`. Use pca.")
    rows = F.normalize(torch.cat(weights).double(), dim=1)
    return _compute_eigenvectors(G, rows.T @ rows, compute_covariance(sample_ws(G, label, SAMPLE_COUNT).cpu()))


def _compute_eigenvectors(G: Generator, matrix: Tensor, covariance: Tensor) -> Tensor:
    """Each has a positive largest component, so that its sign is the same on every machine."""
    vectors = torch.linalg.eigh(matrix).eigenvectors.T.flip(0)
    signs = vectors.take_along_dim(vectors.abs().argmax(1, keepdim=True), dim=1).sign()
    deviations = ((vectors @ covariance) * vectors).sum(1, keepdim=True).clamp(min=0).sqrt()
    return (vectors * signs * deviations).float()[:, None].expand(-1, G.num_ws, -1)


def build_style_mask(G: Generator, styles: list[int] | None, parameter_name: str = "styles") -> Tensor:
    """Boolean `[num_ws, 1]`, true for `styles`, or for all if that is None."""
    if styles and max(styles) >= G.num_ws:
        raise UserError(f"This network has no style {max(styles)}. Give `{parameter_name}` from 0 to {G.num_ws - 1}.")
    return torch.tensor([[styles is None or index in styles] for index in range(G.num_ws)])
