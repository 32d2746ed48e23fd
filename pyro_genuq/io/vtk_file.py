"""A PDE's solution as a file for ParaView or VisIt."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import check_whole
from ..pde import Mesh
from ..pde.domain import Domain
from ..solvers import Solver
from ..writing import check_writable, replacing

_FORMATS = {".vtu": "vtu", ".vtk": "vtk42"}  # only recent viewers read the later legacy format
_RESOLUTIONS = {1: 400, 2: 100, 3: 30}  # by the number of axes


def to_vtk(
    solver: Solver,
    path: str | os.PathLike[str],
    fields: str | Sequence[str] | None = None,
    *,
    refinements: int = 0,
    resolution: int | None = None,
    at: Mapping[str, float] | None = None,
    num_samples: int = 1000,
    seed: int | None = None,
) -> None:
    """Write each field's mean and standard deviation, as point data ``u_mean``, ``u_std``...

    A file that is already there is replaced whole or not at all.

    Args:
        solver: A trained solver.
        path: Ends in ``.vtu`` or ``.vtk``.
        fields: Fields or derivatives, such as ``["u", "u_x"]``. By default all the fields.
        refinements: On a Mesh, how often to halve every edge of its triangles or tetrahedra.
        resolution: On a Box, the points along each free axis: by default 400, 100 or 30 for one,
            two or three. These axes become the file's x, y and z, in their order.
        at: On a Box, values for some axes, as in ``{"t": 0.5}``, which leave one to three free.
        num_samples: As in ``solver.predict``.
        seed: As in ``solver.predict``.

    Example:
        >>> import tempfile, meshio, pyro_genuq as gq
        >>> start = gq.pde.Condition(lambda s: s.u - 1, on="t_min")
        >>> solver = gq.QEP(gq.pde.Problem(gq.pde.Box(t=(0, 1)), lambda s: s.u_t - s.u, [start]))
        >>> history = gq.fit(solver, seed=0)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     to_vtk(solver, f"{folder}/growth.vtu", ["u", "u_t"])
        ...     list(meshio.read(f"{folder}/growth.vtu").point_data)
        ['u_mean', 'u_std', 'u_t_mean', 'u_t_std']
    """
    from skfem.io.meshio import to_meshio  # slow to import

    if not isinstance(solver, Solver):
        raise TypeError(
            f"to_vtk takes a PDE solver and then a path, not a {type(solver).__name__}."
        )
    if (suffix := Path(path).suffix.lower()) not in _FORMATS:
        raise ValueError(f"{path} names no VTK format. End it in {' or '.join(_FORMATS)}.")
    check_writable(path, overwrite=True)
    domain, at = solver.problem.domain, dict(at or {})
    if isinstance(domain, Mesh):
        if at or resolution is not None:
            raise ValueError("at and resolution are for a Box. On a Mesh, use refinements.")
        mesh = _refined(domain, refinements)
    elif refinements:
        raise ValueError("refinements is for a Mesh. On a Box, use resolution.")
    else:
        mesh = _grid(domain, resolution, at)
    free = iter(mesh.p)
    columns = [np.full(mesh.nvertices, at[a]) if a in at else next(free) for a in domain.axes]
    points, file = np.stack(columns, 1), to_meshio(mesh, encode_cell_data=False)
    file.points = np.pad(file.points, [(0, 0), (0, 3 - len(mesh.p))])
    for field in [fields] if isinstance(fields, str) else fields or solver.problem.fields:
        prediction = solver.predict(points, num_samples, field, seed=seed)
        file.point_data[f"{field}_mean"] = prediction.mean.numpy(force=True)
        file.point_data[f"{field}_std"] = prediction.std.numpy(force=True)
    with replacing(path) as partial:
        file.write(partial, _FORMATS[suffix])


def _refined(domain: Mesh, refinements: int) -> Any:
    import skfem

    check_whole(refinements, "refinements", 0)
    kind = skfem.MeshTri if len(domain.axes) == 2 else skfem.MeshTet
    mesh = kind(domain.nodes.T.contiguous().numpy(), domain.cells.T.contiguous().numpy())
    return mesh.refined(int(refinements)).oriented()  # or viewers find negative volumes


def _grid(domain: Domain, resolution: int | None, at: Mapping[str, float]) -> Any:
    import skfem

    free = [index for index, axis in enumerate(domain.axes) if axis not in at]
    if set(at) - set(domain.axes) or len(free) not in _RESOLUTIONS:
        raise ValueError(
            f"A VTK file holds one to three axes, so at={at} must fix all but that many of "
            f"{domain.axes}, as in at={{{domain.axes[-1]!r}: {float(domain.upper[-1])}}}."
        )
    count = _RESOLUTIONS[len(free)] if resolution is None else resolution
    check_whole(count, "resolution", 2)
    lines = np.linspace(domain.lower[free].numpy(), domain.upper[free].numpy(), count).T
    mesh = (skfem.MeshLine1, skfem.MeshQuad, skfem.MeshHex)[len(free) - 1].init_tensor(*lines)
    return skfem.MeshQuad(mesh.p, mesh.t[::-1].copy()) if len(free) == 2 else mesh  # to face +z
