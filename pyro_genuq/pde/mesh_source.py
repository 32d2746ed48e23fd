"""The arrays of a scikit-fem mesh or a gmsh file, checked."""

import os
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .simplices import measures

WHOLE = "whole boundary"


class MeshArrays(NamedTuple):
    """A mesh of simplices.

    Attributes:
        nodes: ``(n, axes)``.
        cells: The nodes of each cell.
        facets: The nodes of each facet that is named or on the boundary.
        behind: For each of those, a point in its cell.
        named: The facets of each face.
    """

    nodes: Tensor
    cells: Tensor
    facets: Tensor
    behind: Tensor
    named: dict[str, Tensor]


def mesh_arrays(source: Any) -> MeshArrays:
    """Read ``source``, and cut its cells and facets into simplices with straight edges."""
    import skfem  # slow to import

    mesh = _read(source) if isinstance(source, str | os.PathLike) else source
    kinds = (skfem.MeshTri, skfem.MeshQuad, skfem.MeshTet, skfem.MeshHex)
    if not isinstance(mesh, kinds) or len(mesh.p) != mesh.elem.refdom.dim():
        raise TypeError(
            "A Mesh needs a gmsh file, or a scikit-fem mesh of triangles or quadrilaterals in the "
            f"plane or of tetrahedra or hexahedra, not a {type(mesh).__name__}."
        )
    cells = mesh.t
    if isinstance(mesh, skfem.MeshQuad):
        cells = skfem.MeshQuad(mesh.p, mesh.t).to_meshtri().t
    elif isinstance(mesh, skfem.MeshHex):
        cells = skfem.MeshHex(mesh.p, mesh.t).to_meshtet().t
    names = {
        name: np.asarray(facets)
        for name, facets in (mesh.boundaries or {}).items()
        if len(facets) and not name.startswith("gmsh:")
    }
    names[WHOLE] = mesh.boundary_facets()
    kept = np.unique(np.concatenate(list(names.values())))
    facets, behind = mesh.facets[:, kept], mesh.p[:, mesh.t[:, mesh.f2t[0, kept]]].mean(1)
    if len(facets) == 4:
        facets = np.hstack([facets[[0, 1, 2]], facets[[0, 2, 3]]])
        kept, behind = np.tile(kept, 2), np.tile(behind, 2)
    used = np.unique(cells)
    nodes = torch.tensor(mesh.p[:, used].T, dtype=torch.float64)
    arrays = MeshArrays(
        nodes,
        *(torch.tensor(np.searchsorted(used, each.T)) for each in (cells, facets)),
        torch.tensor(behind.T, dtype=torch.float64),
        {name: torch.tensor(np.flatnonzero(np.isin(kept, own))) for name, own in names.items()},
    )
    if flat := int((~(measures(nodes[arrays.cells]) > 0)).sum()):
        raise ValueError(f"{flat} of the mesh's cells are flat or have NaN corners. Mesh it again.")
    return arrays


def _read(path: str | os.PathLike[str]) -> Any:
    import meshio
    from skfem.io.meshio import from_meshio

    try:
        found = meshio.gmsh.read(path)
    except OSError:
        raise
    except Exception as error:  # the reader fails in many ways on what is not a whole file
        raise ValueError(
            f"{path} is not a whole gmsh file ({error!r}). Export it again as .msh, or load another "
            "format with skfem.Mesh.load."
        ) from error
    dimension = max((block.dim for block in found.cells), default=0)
    kinds = {block.type for block in found.cells if block.dim == dimension}
    if dimension < 2 or len(kinds) > 1:
        raise ValueError(
            f"{path} has the cells {sorted(kinds)}, and needs one kind that fills a surface or a "
            "volume. In gmsh, put that in a physical group too, and do not mix kinds."
        )
    if dimension == 2 and np.ptp(found.points[:, 2:], axis=0).any():
        raise ValueError(f"{path} is a surface outside the x-y plane. Mesh the volume in it.")
    return from_meshio(found)
