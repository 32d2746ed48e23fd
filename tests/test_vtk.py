"""VTK files, as meshio reads them back."""

import meshio
import numpy as np
import pytest
import skfem

import pyro_genuq as gq
from pyro_genuq.pde import Box, Mesh, Problem

each_suffix = pytest.mark.parametrize("suffix", [".vtu", ".VTK"])
SPANS = {"x": (0.1, 0.7), "y": (-1, 1), "z": (2, 5), "t": (0, 1)}
EDGES = {"line": [1], "quad": [1, 3], "hexahedron": [1, 3, 4]}  # from corner 0, in VTK's order


def untrained(domain, kind=gq.BayesianPINN):
    return kind(Problem(domain, lambda s: (s.u_x - s.v, s.v_x), fields=("u", "v")))


def written(solver, path, *fields, **options):
    gq.to_vtk(solver, path, *fields, num_samples=5, seed=0, **options)
    return meshio.read(path)


def assert_holds(file, solver, points, fields=("u", "v")):
    assert list(file.point_data) == [f"{f}_{part}" for f in fields for part in ("mean", "std")]
    for field in fields:
        prediction = solver.predict(points.astype(float), 5, field, seed=0)
        np.testing.assert_allclose(file.point_data[f"{field}_mean"], prediction.mean)
        np.testing.assert_allclose(file.point_data[f"{field}_std"], prediction.std)


@each_suffix
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_box_is_filled_with_cells_that_are_right_side_out(tmp_path, suffix, axes, capfd):
    solver = untrained(box := Box(**dict(list(SPANS.items())[:axes])))
    file = written(solver, tmp_path / f"box{suffix}", resolution=4)
    (block,), points = file.cells, file.points[:, :axes]
    volumes = np.linalg.det(points[block.data[:, EDGES[block.type]]] - points[block.data[:, :1]])
    np.testing.assert_allclose(volumes, [box.lengths.prod().item() / 3**axes] * 3**axes)
    np.testing.assert_allclose(np.unique(points, axis=0), box.grid(4))
    assert_holds(file, solver, points)
    assert capfd.readouterr() == ("", "")


@each_suffix
@pytest.mark.parametrize("refinements", [0, 2])
@pytest.mark.parametrize(
    ("source", "size"), [(skfem.MeshTri.init_lshaped(), 3), (skfem.MeshHex(), 1)], ids=["L", "cube"]
)
def test_a_mesh_keeps_its_shape_when_refined(tmp_path, suffix, refinements, source, size):
    solver, axes = untrained(mesh := Mesh(source)), len(source.p)
    file = written(solver, tmp_path / f"mesh{suffix}", refinements=refinements)
    (block,), points = file.cells, file.points[:, :axes]
    volumes = np.linalg.det(np.diff(points[block.data], axis=1)) / (2 if axes == 2 else 6)
    assert len(volumes) == len(mesh.cells) * 2 ** (axes * refinements)
    assert volumes.min() > 0 and volumes.sum() == pytest.approx(size)
    assert_holds(file, solver, points)


def test_derivatives_of_a_solution_match_the_closed_form(tmp_path):
    start = gq.pde.Condition(lambda s: s.u - 1, on="t_min")
    solver = gq.QEP(Problem(Box(t=(0, 1)), lambda s: s.u_t - 2 * s.u, [start]), inducing_points=30)
    gq.fit(solver, seed=0)
    file = written(solver, tmp_path / "growth.vtu", "u_t")
    exact = 2 * np.exp(2 * file.points[:, 0])
    np.testing.assert_allclose(file.point_data["u_t_mean"], exact, rtol=1e-4)
    assert (file.point_data["u_t_std"] < 1e-3).all()


def test_four_axes_need_a_slice(tmp_path):
    solver, path = untrained(Box(**SPANS), gq.PINN), tmp_path / "slice.vtu"
    with pytest.raises(ValueError, match=r"one to three axes.*at=\{'t': 1.0\}"):
        gq.to_vtk(solver, path)
    file = written(solver, path, ["v", "u_xt"], at={"y": 0.5}, resolution=3)
    assert_holds(file, solver, np.insert(file.points, 1, 0.5, axis=1), ["v", "u_xt"])


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    solver, path = untrained(Box(x=(0, 1))), tmp_path / "new" / "line.vtu"
    written(solver, path, resolution=3)
    assert len(written(solver, path, resolution=5).points) == 5

    def fail(_, partial, *rest):
        partial.write_text("half")
        raise OSError("The disk is full.")

    monkeypatch.setattr(meshio.Mesh, "write", fail)
    with pytest.raises(OSError, match="full"):
        written(solver, path)
    assert len(meshio.read(path).points) == 5 and list(path.parent.iterdir()) == [path]


def test_bad_requests_are_named_and_write_nothing(tmp_path):
    box, mesh = untrained(Box(x=(0, 1), t=(0, 1))), untrained(Mesh(skfem.MeshTri()))
    for solver, options, message in [
        (box, {"fields": ["w"]}, "Unknown field 'w'"),
        (box, {"resolution": 1}, "resolution must be an integer of at least 2"),
        (box, {"refinements": 1}, "On a Box, use resolution"),
        (box, {"at": {"y": 0}}, "must fix"),
        (box, {"at": {"x": 0, "t": 0}}, "must fix"),
        (box, {"at": {"t": 2}}, "outside the domain"),
        (mesh, {"resolution": 9}, "On a Mesh, use refinements"),
        (mesh, {"at": {"x": 0}}, "On a Mesh, use refinements"),
        (mesh, {"refinements": 0.5}, "refinements must be an integer"),
    ]:
        with pytest.raises(ValueError, match=message):
            gq.to_vtk(solver, tmp_path / "a.vtu", **options)
    with pytest.raises(ValueError, match=r"End it in \.vtu or \.vtk"):
        gq.to_vtk(box, tmp_path / "a.vtp")
    with pytest.raises(TypeError, match="PDE solver and then a path"):
        gq.to_vtk(tmp_path / "a.vtu", box)
    assert not list(tmp_path.iterdir())
    (tmp_path / "a.vtu").mkdir()
    with pytest.raises(IsADirectoryError, match="is a folder"):
        gq.to_vtk(box, tmp_path / "a.vtu")
