"""Meshes as domains, against closed forms, brute force and scikit-fem."""

import math
from functools import cache

import matplotlib
import meshio
import numpy as np
import pytest
import skfem
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from scipy.spatial import ConvexHull, Delaunay
from torch.testing import assert_close

import pyro_genuq as gq
from pyro_genuq.pde import Condition, Mesh, Observations, Periodic, Problem, simplices
from pyro_genuq.pde.box_tree import BoxTree
from pyro_genuq.pde.domain import Rule, irrational_shares

WHOLE, SIDES = "whole boundary", 24
AREA, EDGE = SIDES / 2 * math.sin(2 * math.pi / SIDES), 2 * SIDES * math.sin(math.pi / SIDES)
seeds, each_dimension = st.integers(0, 999), pytest.mark.parametrize("axes", [2, 3])


def rand(*shape):
    return torch.rand(*shape, dtype=torch.float64)


def ring(inner=0.5):
    """The region between two regular polygons."""
    turns = np.exp(2j * np.pi * np.arange(SIDES) / SIDES)
    nodes = (np.linspace(inner, 1, 3)[:, None] * turns).ravel()
    here = np.arange(2 * SIDES)
    after = here - here % SIDES + (here + 1) % SIDES
    cells = np.hstack([[here, after, after + SIDES], [here, after + SIDES, here + SIDES]])
    return skfem.MeshTri(np.stack([nodes.real, nodes.imag]), cells).with_boundaries(
        {"inner": lambda x: np.hypot(*x) < 0.75, "outer": lambda x: np.hypot(*x) > 0.75}
    )


def holed(axes, seed):
    """A random mesh without a third of its cells, and scipy's way to tell what is in it."""
    torch.manual_seed(seed)
    found = Delaunay((rand(12, axes) * (0.1 + 5 * rand(axes)) - 3).numpy())
    kept = np.arange(len(found.simplices)) % 3 != 1
    kind = skfem.MeshTri if axes == 2 else skfem.MeshTet
    mesh = Mesh(kind(found.points.T.copy(), found.simplices[kept].T.copy()))
    return mesh, lambda points: torch.tensor(np.append(kept, False)[found.find_simplex(points)])


def tiles(axes, count):
    lower = torch.cartesian_prod(*[torch.arange(count, dtype=torch.float64)] * axes)
    return lower / count, (lower + 1) / count


def rule(count):
    return Rule(rand(count, 1), torch.full((count,), 1 / count))


def size(mesh):
    return simplices.measures(mesh.nodes[mesh.cells]).sum().item()


@given(seeds, st.integers(1, 4), st.integers(1, 40), st.integers(0, 20))
def test_the_tree_finds_the_pairs_that_brute_force_does(seed, axes, count, asked):
    torch.manual_seed(seed)  # whole numbers, so that many boxes only touch or are flat
    own, other = (torch.randint(6, (2, n, axes)).double().sort(0).values for n in (count, asked))
    expected = ((other[0][:, None] <= own[1]) & (other[1][:, None] >= own[0])).all(2).nonzero()
    pairs = torch.stack(BoxTree(*own).touching(*other), 1)
    assert sorted(pairs.tolist()) == expected.tolist() and (pairs[:, 0].diff() >= 0).all()


@given(seeds, st.integers(2, 3))
def test_measures_and_normals_are_those_of_qhull(seed, axes):
    torch.manual_seed(seed)
    corners = rand(axes + 1, axes)
    hull = ConvexHull(corners.numpy())
    facets = corners[torch.tensor(hull.simplices)]
    assert simplices.measures(corners[None]).item() == pytest.approx(hull.volume)
    assert simplices.measures(facets).sum().item() == pytest.approx(hull.area)
    assert_close(simplices.normals(facets, corners.mean(0)), torch.tensor(hull.equations[:, :-1]))


def test_a_thin_cell_keeps_its_area():
    thin = torch.tensor([[[0, 0], [1, 1], [1, 1 + 2**-30]]], dtype=torch.float64)
    assert simplices.measures(thin).item() == pytest.approx(2**-31, rel=1e-6, abs=0)


@given(seeds, st.integers(1, 3))
def test_spread_points_have_the_moments_of_a_uniform_law(seed, axes):
    torch.manual_seed(seed)
    cells = rand(3, axes + 1, axes)
    points, _ = simplices.spread(cells, irrational_shares(4000, axes))
    weights = cells.diff(dim=1).det().abs()
    squares = (cells.square().sum(1) + cells.sum(1).square()) / ((axes + 1) * (axes + 2))
    assert_close(points.mean(0), weights @ cells.mean(1) / weights.sum(), atol=0.01, rtol=0)
    assert_close(points.square().mean(0), weights @ squares / weights.sum(), atol=0.01, rtol=0)


@given(seeds, st.integers(2, 3), st.floats(0.1, 1))
def test_clipped_pieces_are_short_and_cover_what_is_in_the_cube_once(seed, axes, longest):
    torch.manual_seed(seed)
    cell = 2 * rand(1, axes + 1, axes) - 0.5
    pieces, _ = simplices.clipped(cell, 2 * longest)
    assert (torch.cdist(pieces, pieces) <= 2 * longest + 1e-12).all()
    points = simplices.within(cell.expand(30, -1, -1), rand(30, axes))
    gaps = points[((points > 0) & (points < 1)).all(1)] - pieces[:, :1]
    shares = gaps @ (pieces[:, 1:] - pieces[:, :1]).inverse()
    assert (((shares > 0).all(2) & (shares.sum(2) < 1)).sum(0) == 1).all()


@given(seeds, st.integers(2, 3))
def test_contains_agrees_with_scipy(seed, axes):
    mesh, holds = holed(axes, seed)
    points = mesh.from_unit(1.2 * rand(300, axes) - 0.1)
    assert torch.equal(mesh.contains(points), holds(points))
    assert mesh.contains(mesh.nodes).all() and mesh.contains(mesh.nodes.float(), roughly=True).all()
    assert holds(inside := mesh.interior(50)).all() and len(inside) == 50
    assert holds(mesh.landmarks(3)).all() and holds(mesh.probes()[0]).all()


def test_points_of_the_true_circle_count_as_inside_but_not_those_of_the_hole():
    mesh, turns = Mesh(ring()), torch.linspace(0, 6, 50)
    circle = torch.stack([turns.cos(), turns.sin()], 1)
    assert mesh.contains(circle, roughly=True).all() and not mesh.contains(circle[1:]).all()
    assert not mesh.contains(torch.cat([0.45 * circle, 1.05 * circle]), roughly=True).any()


@given(seeds, st.integers(2, 3))
def test_normals_point_out_of_any_mesh(seed, axes):
    mesh, holds = holed(axes, seed)
    points, normals = mesh.boundary(WHOLE, [10] * axes)
    assert holds(points - 1e-8 * normals).all() and not holds(points + 1e-8 * normals).any()


@pytest.mark.parametrize("kind", ["Tri", "Tri2", "Quad", "Quad2", "Tet", "Tet2", "Hex", "Hex2"])
def test_the_divergence_theorem_holds_on_every_kind_of_cell(kind):
    cube = getattr(skfem, f"Mesh{kind.rstrip('2')}")().refined(1)
    axes = len(cube.p)
    sheared = type(cube)((np.eye(axes) + rand(axes, axes).numpy() / 2) @ cube.p, cube.t)
    volume = skfem.Basis(sheared, sheared.elem()).dx.sum()
    area = skfem.FacetBasis(sheared, sheared.elem()).dx.sum()
    mesh = Mesh(getattr(skfem, f"Mesh{kind}").from_mesh(sheared))
    points, normals = mesh.boundary(WHOLE, [2000] * axes)
    weights = 1 / (mesh.lengths * normals).norm(dim=1)  # the points are even in the unit box
    moments = area * (weights * (points - points.mean(0)).T) @ normals / weights.sum()
    assert size(mesh) == pytest.approx(volume)
    assert_close(moments, volume * torch.eye(axes).double(), atol=0.02, rtol=0)


def test_warped_hexahedra_leave_no_gaps_however_they_are_turned():
    cube = skfem.MeshHex().refined(2)
    corners = cube.elem.refdom.p.T
    turn = [corners.tolist().index([1 - y, x, z]) for x, y, z in corners.tolist()]
    cells = np.where(np.arange(64) % 3, cube.t, cube.t[turn])
    mesh = Mesh(skfem.MeshHex(cube.p + 0.06 * rand(3, 125).numpy(), cells))
    assert mesh.contains(0.1 + 0.8 * rand(5000, 3)).all()
    points, normals = mesh.boundary(WHOLE, [50] * 3)
    assert mesh.contains(points - 1e-8 * normals).all()
    assert not mesh.contains(points + 1e-8 * normals).any()


@each_dimension
@settings(max_examples=8)
@given(seeds, st.integers(1, 3))
def test_scattered_points_are_on_the_boundary_and_in_their_boxes(axes, seed, count):
    (mesh, holds), (lower, upper) = holed(axes, seed), tiles(axes, count)
    points, owners, weights, normals = mesh.scatter(WHOLE, lower, upper, rule(8))
    assert (owners.diff() >= 0).all() and (weights > 0).all()
    assert ((points > lower[owners] - 1e-6) & (points < upper[owners] + 1e-6)).all()
    points = mesh.from_unit(points)
    assert holds(points - 1e-8 * normals).all() and not holds(points + 1e-8 * normals).any()


@pytest.mark.parametrize(("face", "radius"), [("outer", 1), ("inner", 0.5)])
def test_scattered_weights_add_up_to_the_length_of_a_face(face, radius):
    points, _, weights, _ = Mesh(ring()).scatter(face, *tiles(2, 2), rule(20))
    assert weights.sum().item() == pytest.approx(EDGE * radius, rel=0.03)  # the boxes are 1 wide
    assert ((2 * points - 1).norm(dim=1) - radius).abs().max() < 0.01


def test_a_boundary_along_the_side_of_a_box_belongs_to_the_box_behind_it():
    mesh, (lower, upper) = Mesh(skfem.MeshTri.init_lshaped()), tiles(2, 2)
    _, owners, weights, _ = mesh.scatter(WHOLE, lower, upper, rule(20))
    assert owners.bincount(weights, 4).tolist() == pytest.approx([2, 3, 3, 0], abs=0.05)
    assert not mesh.cuts(lower, upper).any()


@pytest.mark.parametrize("width", [0.5, 1e-4, 1e-9])
def test_boxes_of_any_size_at_an_inner_corner_are_kept_or_dropped_whole(width):
    lower, upper = (0.5 + width * (2 * ends - 1) for ends in tiles(2, 2))
    first, last = Mesh(skfem.MeshTri.init_lshaped()).trimmed(lower, upper)
    assert torch.equal(first[:3], lower[:3]) and torch.equal(last[:3], upper[:3])
    assert (first[3] > last[3]).all()


@each_dimension
@settings(max_examples=8)
@given(seeds, st.integers(1, 3))
def test_trimmed_boxes_lose_none_of_the_domain_and_uncut_ones_are_all_in_or_out(axes, seed, count):
    (mesh, holds), (lower, upper) = holed(axes, seed), tiles(axes, count)
    first, last = mesh.trimmed(lower, upper)
    points = lower.lerp(upper, rand(300, *lower.shape))
    inside = holds(mesh.from_unit(points))
    assert ((points >= first) & (points <= last)).all(2)[inside].all()
    assert mesh.cuts(lower, upper)[inside.any(0) & ~inside.all(0)].all()


def test_trimming_is_tight_and_keeps_a_tip_that_barely_enters():
    mesh = Mesh(skfem.MeshTri(np.array([[0, 1, 0.5], [0, 0, 1]]), np.array([[0], [1], [2]])))
    lower = torch.tensor([[0, 0.5], [0, 0.995], [0, 0.8]], dtype=torch.float64)
    upper = torch.tensor([[1, 1], [1, 2], [0.2, 1]], dtype=torch.float64)
    first, last = mesh.trimmed(lower, upper)
    assert_close(first[:2], first.new_tensor([[0.25, 0.5], [0.5, 0.995]]), atol=1 / 16, rtol=0)
    assert_close(last[:2], last.new_tensor([[0.75, 1], [0.5, 1]]), atol=1 / 16, rtol=0)
    assert (first < last).all(1).tolist() == [True, True, False]
    assert not len(mesh.trimmed(lower[:0], upper[:0])[0])


def write_ring(path, version="2.2", binary=False, names=("inner", "outer"), order=1):
    """Curves and surfaces are numbered apart, so the surface shares the number 1."""
    mesh = ring() if order == 1 else skfem.MeshTri2.from_mesh(ring())
    lines = np.vstack([mesh.facets, mesh.nvertices + np.arange(mesh.nfacets)])[: order + 1].T
    line, triangle = ("line", "triangle") if order == 1 else ("line3", "triangle6")
    cells = [(line, lines[facets]) for facets in ring().boundaries.values()]
    cells.append((triangle, mesh.dofs.element_dofs.T))
    tags = [np.full(len(data), tag) for (_, data), tag in zip(cells, (1, 2, 1), strict=True)]
    entities = np.tile([2, 1], (mesh.p.shape[1], 1))
    entities[cells[0][1]], entities[cells[1][1]] = (1, 1), (1, 2)
    file = meshio.Mesh(
        np.pad(mesh.p.T, [(0, 0), (0, 1)]),
        cells,
        {"gmsh:dim_tags": entities},
        {"gmsh:physical": tags, "gmsh:geometrical": tags},
        {name: [tag, 1] for tag, name in enumerate(names, 1)} | {"plate": [1, 2]},
    )
    meshio.gmsh.write(path, file, version, binary)
    return path


def assert_is_the_ring(mesh, names=("inner", "outer")):
    assert mesh.faces == (*names, WHOLE) and size(mesh) == pytest.approx(0.75 * AREA)
    for face, radius in zip(names, (0.5, -1), strict=False):
        points, normals = mesh.boundary(face, [50, 50])
        assert_close(points, -radius * normals, atol=0.14 * abs(radius), rtol=0)
        assert normals.mean(0).norm() < 0.1


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("version", ["2.2", "4.1"])
def test_gmsh_files_keep_their_shape_and_names(tmp_path, version, binary, order):
    assert_is_the_ring(Mesh(write_ring(tmp_path / "a.msh", version, binary, order=order)))
    assert_is_the_ring(Mesh(write_ring(tmp_path / "b.msh", version, binary, ())), ("1", "2"))


@pytest.mark.parametrize("version", ["2.2", "4.1"])
def test_a_file_that_an_editor_saved_is_the_same_mesh(tmp_path, version):
    path = write_ring(tmp_path / "ring.msh", version)
    path.write_text(f"\n{path.read_text()}\n\n", "utf-8-sig", newline="\r\n")
    assert_is_the_ring(Mesh(str(path)))


SQUARE = """$MeshFormat\n2.2 0 8\n$EndMeshFormat
$PhysicalNames\n3\n2 1 "plate"\n1 1 "floor"\n1 2 "hot walls"\n$EndPhysicalNames
$Nodes\n4\n1 0 0 0\n2 1 0 0\n3 1 1 1e-17\n5 0 1 0\n$EndNodes
$Elements\n6\n1 1 2 1 1 1 2\n2 1 2 2 1 1 2\n3 1 2 2 2 2 3
4 2 2 1 1 1 2 3\n5 2 2 1 1 1 3 5\n6 2 2 7 1 1 3 5\n$EndElements
"""


def test_groups_may_share_facets_cells_and_numbers(tmp_path):
    (path := tmp_path / "square.msh").write_text(SQUARE)
    mesh = Mesh(path)
    sides = {face: len(mesh.probes(face)[1].unique(dim=0)) for face in mesh.faces}
    assert sides == {"floor": 1, "hot walls": 2, WHOLE: 4} and size(mesh) == pytest.approx(1)


@pytest.mark.parametrize("kind", [skfem.MeshQuad, skfem.MeshTet, skfem.MeshHex])
def test_names_that_scikit_fem_saved_are_read(tmp_path, kind):
    kind().refined(1).with_boundaries({"lid": lambda x: x[1] == 1}).save(tmp_path / "cube.msh")
    points, normals = Mesh(tmp_path / "cube.msh").probes("lid")
    assert (points[:, 1] == 1).all() and (normals[:, 1] == 1).all()


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("version", ["2.2", "4.1"])
def test_a_file_cut_short_anywhere_is_refused(tmp_path, version, binary):
    path = write_ring(tmp_path / "ring.msh", version, binary)
    content = path.read_bytes()
    for length in (*range(0, len(content) - 30, 499), *range(len(content) - 30, len(content) - 1)):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"ring\.msh is not a whole gmsh file"):
            Mesh(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1e-17", "0.5", "outside the x-y plane"),
        ("\n", "\r", "line ends"),
        ("1e-17", "0,0", "is damaged"),
        ("2 1 0 0", "2 0.5 0.5 0", "1 of the mesh's cells are flat"),
        ("2 1 0 0", "2 nan 0 0", "NaN corners"),
        ("1 1 2 3\n", "1 1 2 4\n", "nodes that it does not list"),
        ("6 2 2 7 1 1", "6 3 2 7 1 2 1", r"\['quad', 'triangle'\].*do not mix"),
        ("$Elements\n6", "$Elements\n3", r"\['line'\].*physical group"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, old, new, message):
    (path := tmp_path / "square.msh").write_text(SQUARE.replace(old, new))
    with pytest.raises(ValueError, match=message):
        Mesh(path)


def test_other_bad_input_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.msh"):
        Mesh(tmp_path / "absent.msh")
    line = np.linspace(0, 1, 4)
    periodic = skfem.MeshTri1DG.init_tensor(line, line, periodic=[0])
    for source in (None, np.zeros((3, 2)), skfem.MeshLine(), periodic):
        with pytest.raises(TypeError, match=f"not a {type(source).__name__}"):
            Mesh(source)
    square = skfem.MeshTri()
    with pytest.raises(ValueError, match="no cells"):
        Mesh(skfem.MeshTri(square.p, square.t[:, :0]))
    with pytest.raises(ValueError, match=r"2 of the mesh's nodes .* crack"):
        Mesh(skfem.MeshTri(square.p[:, square.t.T.ravel()], np.arange(6).reshape(2, 3).T))
    with pytest.raises(TypeError, match=r"pde\.Mesh\(...\), not a MeshTri"):
        Problem(square, laplacian)
    mesh = Mesh(ring())
    with pytest.raises(ValueError, match=r"Unknown boundary 'x_min'.*'inner', 'outer'"):
        Problem(mesh, laplacian, [Condition(lambda s: s.u, on="x_min")])
    with pytest.raises(ValueError, match=r"Only an axis of a pde\.Box can be Periodic"):
        Problem(mesh, laplacian, [Periodic("x")])
    with pytest.raises(ValueError, match=r"outside the domain .* \[0.0, 0.0\]"):
        Problem(mesh, observations=[Observations("u", [[0.7, 0], [0, 0]], [1, 2])])


def laplacian(s):
    return s.u_xx + s.u_yy


def exact(points):
    return points[:, 0].exp() * points[:, 1].sin()


def mixed(source):
    """Values on the outer polygon, and the flux through the inner one."""

    def flux(s):
        return s.u_n - s.x.exp() * (s.n_x * s.y.sin() + s.n_y * s.y.cos())

    value = Condition(lambda s: s.u - s.x.exp() * s.y.sin(), on="outer")
    return Problem(Mesh(source), laplacian, [value, Condition(flux, on="inner")])


@cache
def solved():
    solver = gq.QEP(mixed(ring()), inducing_points=150)
    gq.fit(solver, seed=0)
    return solver


def test_values_and_fluxes_on_a_ring_give_the_harmonic_function():
    points = solved().problem.domain.grid(15)
    assert_close(solved().predict(points).mean, exact(points), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="outside the domain"):
        solved().predict([[0.1, 0.2]])


def test_a_flux_out_of_a_hole_gives_the_logarithm():
    outer = Condition(lambda s: s.u - s.x.hypot(s.y).log(), on="outer")
    inner = Condition(
        lambda s: s.u_n + 0.5 * math.cos(math.pi / SIDES) / (s.x**2 + s.y**2), "inner"
    )
    solver = gq.QEP(Problem(mesh := Mesh(ring()), laplacian, [outer, inner]), inducing_points=200)
    gq.fit(solver, seed=0)
    points = mesh.grid(15)
    assert_close(solver.predict(points).mean, points.norm(dim=1).log(), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("source", "faces"),
    [
        (skfem.MeshTri().with_defaults(), ["left", "right", "top"]),
        (ring(), "outer"),
    ],
    ids=["side", "hole"],
)
def test_a_boundary_without_a_condition_warns(source, faces):
    value = Condition(lambda s: s.u - s.x.exp() * s.y.sin(), on=faces)
    problem = Problem(Mesh(source), laplacian, [value])
    assert not problem.is_closed and solved().problem.is_closed
    with pytest.warns(gq.UnresolvedWarning, match="not unique"):
        gq.fit(gq.QEP(problem, inducing_points=150), seed=0)


def test_a_solver_loads_with_its_own_mesh_alone(tmp_path):
    gq.save(solved(), path := tmp_path / "ring.safetensors")
    loaded, points = gq.load(path, problem=mixed(ring())), [[0.7, 0.1]]
    assert_close(loaded.predict(points).mean, solved().predict(points).mean)
    swapped = dict(zip(("outer", "inner"), ring().boundaries.values(), strict=True))
    for other in (ring(0.49), ring().with_boundaries(swapped)):
        with pytest.raises(ValueError, match="differs in the domain"):
            gq.load(path, problem=mixed(other))


@pytest.mark.filterwarnings("ignore::pyro_genuq.UnresolvedWarning")
def test_a_pinn_learns_on_a_mesh():
    solver = gq.PINN(mixed(ring()), hidden=(16,), collocation_points=100)
    gq.fit(solver, epochs=400, seed=0)
    points = solver.problem.domain.grid(15)
    assert (solver.predict(points, 2).mean - exact(points)).abs().mean() < 0.05


def test_the_plot_leaves_the_hole_blank():
    matplotlib.use("agg")
    figure = gq.plots.solution(solved(), exact, resolution=21)
    pyplot.close("all")
    mean, _, error = (ax.collections[0].get_array().ravel() for ax in figure.axes[:3])
    points = solved().problem.domain.lattice(21)
    radii = points.norm(dim=1).numpy()
    assert mean.mask[(radii < 0.49) | (radii > 1.001)].all() and error.max() < 1e-4
    assert not mean.mask[(radii > 0.51) & (radii < 0.99)].any()
    assert abs(mean - exact(points).numpy()).max() < 1e-4


def test_a_ball_is_solved_and_plotted_in_slices():
    mesh = Mesh(skfem.MeshTet.init_ball(1))
    robin = Condition(
        lambda s: s.u + s.u_n - s.x * (s.y + s.n_y) - s.y * s.n_x - s.z * (s.z + 2 * s.n_z)
    )
    solver = gq.QEP(
        Problem(mesh, lambda s: laplacian(s) + s.u_zz - 2, [robin]), inducing_points=150
    )
    gq.fit(solver, seed=0)
    matplotlib.use("agg")
    figure = gq.plots.solution(
        solver, lambda p: p[:, 0] * p[:, 1] + p[:, 2] ** 2, at={"y": 0.5}, resolution=15
    )
    line = gq.plots.solution(solver, at={"x": 0, "y": 0.5}, resolution=15).axes[0].lines[0]
    pyplot.close("all")
    assert figure.axes[2].collections[0].get_array().max() < 1e-3
    assert np.isnan(line.get_ydata()[[0, -1]]).all() and abs(line.get_ydata()[7]) < 1e-3
    with pytest.raises(ValueError, match="all the points lie outside"):
        gq.plots.solution(solver, at={"z": 2})
