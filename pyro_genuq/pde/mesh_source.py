"""The arrays of a scikit-fem mesh or a gmsh file, checked."""

import os
import string
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .simplices import measures

WHOLE = "whole boundary"
_CORNERS = {"line": 2, "triangle": 3, "quad": 4, "tetra": 4, "hexahedron": 8}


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
    periodic = isinstance(mesh, skfem.mesh.mesh_dg.MeshDG)
    if periodic or not isinstance(mesh, kinds) or len(mesh.p) != mesh.elem.refdom.dim():
        raise TypeError(
            "A Mesh needs a gmsh file, or a scikit-fem mesh of triangles or quadrilaterals in the "
            f"plane or of tetrahedra or hexahedra, not a {type(mesh).__name__}."
        )
    cells = mesh.t
    if isinstance(mesh, skfem.MeshQuad):
        cells = _halves(cells)
    elif isinstance(mesh, skfem.MeshHex):
        # Cones from the lowest-numbered corner fit together even where the faces are warped.
        bases = _halves(mesh.facets[:, mesh.t2f.ravel()])
        tips = np.tile(cells.min(0), 12)
        cells = np.vstack([bases, tips])[:, (bases != tips).all(0)]
    used = np.unique(cells)
    nodes = torch.tensor(mesh.p[:, used].T, dtype=torch.float64)
    cells = torch.tensor(np.searchsorted(used, cells.T))
    _check(nodes, cells)
    names = {
        str(name): np.asarray(facets)
        for name, facets in (mesh.boundaries or {}).items()
        if len(facets) and not str(name).startswith("gmsh:")
    }
    names[WHOLE] = mesh.boundary_facets()
    kept = np.unique(np.concatenate(list(names.values())))
    facets, behind = mesh.facets[:, kept], mesh.p[:, mesh.t[:, mesh.f2t[0, kept]]].mean(1)
    if len(facets) == 4:
        facets, kept, behind = _halves(facets), np.tile(kept, 2), np.tile(behind, 2)
    return MeshArrays(
        nodes,
        cells,
        torch.tensor(np.searchsorted(used, facets.T)),
        torch.tensor(behind.T, dtype=torch.float64),
        {name: torch.tensor(np.flatnonzero(np.isin(kept, own))) for name, own in names.items()},
    )


def _halves(quads: np.ndarray) -> np.ndarray:
    """``(4, n)`` corners as ``(3, 2n)``, cut through the lowest-numbered corner."""
    turned = np.take_along_axis(quads, (quads.argmin(0) + np.arange(4)[:, None]) % 4, 0)
    return np.hstack([turned[[0, 1, 2]], turned[[0, 2, 3]]])


def _check(nodes: Tensor, cells: Tensor) -> None:
    if not len(cells):
        raise ValueError("The mesh has no cells. Mesh it again.")
    corners = nodes[cells]
    least = 1e-14 * (corners.amax(1) - corners.amin(1)).prod(1)
    if flat := int((~(measures(corners) > least)).sum()):
        raise ValueError(f"{flat} of the mesh's cells are flat or have NaN corners. Mesh it again.")
    places = ((nodes - nodes.amin(0)) / (nodes.amax(0) - nodes.amin(0))).numpy().round(12)
    if twins := len(nodes) - len(np.unique(places, axis=0)):
        raise ValueError(
            f"{twins} of the mesh's nodes lie on others, so it has a crack or an unjoined seam. "
            "Merge them, with Coherence Mesh in gmsh or remove_duplicate_nodes in scikit-fem."
        )


def _read(path: str | os.PathLike[str]) -> Any:
    import meshio
    from skfem.io.meshio import from_meshio

    found = _parsed(path)
    dimension = max((block.dim for block in found.cells), default=0)
    blocks = [block for block in found.cells if block.dim == dimension]
    kinds = sorted({_kind(block) for block in blocks})
    if dimension < 2 or len(kinds) > 1 or kinds[0] not in _CORNERS:
        raise ValueError(
            f"{path} has the cells {kinds}, and needs only triangles, quadrilaterals, tetrahedra "
            "or hexahedra. In gmsh, put the surface or volume in a physical group too, and do not "
            "mix kinds."
        )
    cells = np.vstack([_corners(block) for block in blocks])
    if cells.min() < 0:
        raise ValueError(f"{path} has cells with nodes that it does not list. Export it again.")
    extent = np.ptp(found.points[cells.ravel()], axis=0)
    if dimension == 2 and extent[2] > 1e-9 * extent.max():
        raise ValueError(
            f"{path} is a surface outside the x-y plane. Turn it into that plane, or mesh the "
            "volume and put that in a physical group too."
        )
    # Version 2.2 lists a cell again for each further group that it is in.
    once = np.sort(np.unique(np.sort(cells), axis=0, return_index=True)[1])
    tags = {key: data for key, data in found.cell_data.items() if key.startswith("skfem:")}
    mesh = from_meshio(meshio.Mesh(found.points, {kinds[0]: cells[once]}, cell_data=tags))
    groups = _groups(found, dimension - 1)
    numbers = {frozenset(facet): i for i, facet in enumerate(mesh.facets.T.tolist())}
    return mesh.with_boundaries(
        {name: np.array([numbers[f] for f in own if f in numbers]) for name, own in groups.items()}
    )


def _parsed(path: str | os.PathLike[str]) -> Any:
    from meshio.gmsh.main import read_buffer

    with open(path, "rb") as file:
        content = file.read()
        for mark in ("$MeshFormat", "$EndNodes", "$EndElements"):
            if mark.encode() not in content:
                raise ValueError(
                    f"{path} is not a whole gmsh file: it has no {mark} in ASCII. Export it again "
                    "as .msh, or load another format with skfem.Mesh.load."
                )
        if b"\n" not in content:
            raise ValueError(f"{path} has no LF or CRLF line ends. Save it with either.")
        file.seek(content.index(b"$MeshFormat"))
        try:
            return read_buffer(file)
        except Exception as error:  # the reader fails in many ways
            raise ValueError(
                f"{path} is damaged, or is a form of gmsh file that meshio cannot read "
                f"({type(error).__name__}: {error}). Export it again, without Mesh.SaveAll or "
                "Mesh.SaveParametric."
            ) from error


def _groups(found: Any, dimension: int) -> dict[str, set[frozenset[int]]]:
    """The corners of each physical group's facets. One without a name goes by its number."""
    # scikit-fem's own reading mixes up groups that share a number or a facet.
    names = {tag: name for name, (tag, dim) in found.field_data.items() if dim == dimension}
    groups: dict[str, set[frozenset[int]]] = defaultdict(set)
    for index, tags in enumerate(found.cell_data.get("gmsh:physical", [])):
        if found.cells[index].dim == dimension:
            # In version 4.1 a tag gives only a facet's first group, and the sets give the others.
            rows = {names.get(tag, str(tag)): abs(tags) == tag for tag in set(abs(tags)) - {0}}
            sets = [(n, found.cell_sets[n][index]) for n in names.values() if n in found.cell_sets]
            for name, own in (*rows.items(), *sets):
                groups[name].update(map(frozenset, _corners(found.cells[index])[own].tolist()))
    return dict(sorted(groups.items()))


def _kind(block: Any) -> str:
    return str(block.type).rstrip(string.digits)  # of any order


def _corners(block: Any) -> Any:
    return block.data[:, : _CORNERS[_kind(block)]]
