"""Users' files in, and draws out. Each file is written by its format's own library."""

import csv
import io
import os
import tracemalloc

import h5netcdf
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_array_equal

from pyro_genuq.io.data_files import list_arrays, read_arrays
from pyro_genuq.io.draws_file import check_draws_path, write_draws
from pyro_genuq.io.formats import ArrayInfo
from pyro_genuq.writing import check_writable, replacing

U = np.random.default_rng(0).normal(size=(5, 3, 4))
V = np.arange(5.0)


def hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def matlab_73(path, **arrays):
    """MATLAB's layout: column-major arrays of at least two axes, each marked with its class."""

    def put(group, name, value):
        if isinstance(value, dict):
            return [put(group.require_group(name), *item) for item in value.items()]
        if isinstance(value, str):
            kind, value = "char", np.array([[ord(letter) for letter in value]], "u2")
        elif value.dtype == object:
            cells = [put(file, f"#refs#/{name}{i}", c).ref for i, c in enumerate(value)]
            kind, value = "cell", np.array([cells], h5py.ref_dtype)
        elif value.dtype == bool:
            kind, value = "logical", value.astype("u1")
        elif value.dtype == complex:
            kind, value = "double", value.view([("real", "f8"), ("imag", "f8")])
        else:
            kind = "double"
        dataset = group.create_dataset(name, data=np.atleast_2d(value).T)
        dataset.attrs["MATLAB_class"] = np.bytes_(kind)
        return dataset

    with h5py.File(path, "w", userblock_size=512) as file:
        for item in arrays.items():
            put(file, *item)


def matlab_5(path, **arrays):
    scipy.io.savemat(path, arrays, appendmat=False)


def netcdf(engine):
    def write(path, **arrays):
        dataset = xr.Dataset({k: (("time", "y", "x")[: a.ndim], a) for k, a in arrays.items()})
        dataset.to_netcdf(path, engine=engine)

    return write


WRITERS = {
    "a.npz": np.savez,
    "packed.npz": np.savez_compressed,
    "a.pt": lambda path, **arrays: torch.save(
        {name: torch.tensor(array) for name, array in arrays.items()}, path
    ),
    "a.H5": hdf5,
    "four.nc": netcdf("h5netcdf"),
    "classic.nc": netcdf("scipy"),
    "five.mat": matlab_5,
    "seven.MAT": matlab_73,
}


def read(path, name, *axis, **options):
    return read_arrays([path], [name], *axis, **options)[name]


def refused(path, name, cause, *axis):
    with pytest.raises((ValueError, OSError), match=cause) as caught:
        read(path, name, *axis)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def write(text):
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return write


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_arrays(name, tmp_path):
    WRITERS[name](path := tmp_path / name, u=U, v=V, flag=V > 2)
    shapes = {info.name: (info.shape, info.dtype) for info in list_arrays(path)}
    assert shapes == {"u": (U.shape, "float64"), "v": ((5,), "float64"), "flag": ((5,), "bool")}
    arrays = read_arrays([path], ["v", " U", "flag"], -1)
    assert list(arrays) == ["v", " U", "flag"]
    for array, truth in zip(arrays.values(), (V, U.transpose(2, 0, 1), V > 2), strict=True):
        assert_array_equal(array, truth, strict=True)
        assert array.flags.c_contiguous and array.flags.writeable
    refused(path, "w", "no 'w'.*'u'")
    refused(path, "u", "from -3 to 2", 3)
    refused(path, "u", "'day'", "day")


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_files_are_refused(name, tmp_path):
    WRITERS[name](path := tmp_path / name, u=U)
    whole = path.read_bytes()
    for content in (whole[:3], whole[:60], whole[: len(whole) // 2], whole[:-40], b"u,v\n1,2\n"):
        path.write_bytes(content)
        refused(path, "u", "damaged")
    path.write_bytes(b"")
    refused(path, "u", "empty")


def test_paths_that_hold_no_data_are_refused(tmp_path):
    refused(tmp_path, "u", "folder")
    refused(tmp_path / "absent.npz", "u", "no file")
    (tmp_path / "a.xlsx").write_text("u")
    refused(tmp_path / "a.xlsx", "u", "suffix.*npz")


def test_names_are_found_across_files(tmp_path):
    np.savez(tmp_path / "a.npz", u=U, t=V, T=-V)
    np.save(tmp_path / "u.npy", V.astype(">f4"))
    torch.save(torch.ones(2, dtype=torch.bfloat16, requires_grad=True), tmp_path / "w.pt")
    torch.save({"train": {"x": torch.eye(2)}, "epoch": 3}, tmp_path / "b.pth")
    paths = sorted(tmp_path.iterdir()) * 2
    truth = {"a.npz:u": U, f"{tmp_path}/u.npy:u": V, "T": -V, "w": [1, 1], "train/x": np.eye(2)}
    for name, array in read_arrays(paths, list(truth)).items():
        assert_array_equal(array, truth[name])
        assert array.dtype.isnative
    for name in ("u", " t"):
        with pytest.raises(ValueError, match=r"ambiguous.*a\.npz:"):
            read_arrays(paths, [name])


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_is_run(tmp_path):
    trap = Trap(tmp_path / "ran")
    np.savez(tmp_path / "a.npz", u=np.array([trap]), v=V)
    torch.save({"u": trap}, tmp_path / "a.pt")
    for name in ("a.npz", "a.pt"):
        refused(tmp_path / name, "u", "could run code")
    assert_array_equal(read(tmp_path / "a.npz", "v"), V)
    assert not (tmp_path / "ran").exists()


def test_only_labels_may_be_other_than_real_numbers(tmp_path):
    days = np.array(["2020-01-01", "2020-01-03"], "M8[ns]")
    arrays = {"text": ["a", "b"], "dates": days, "complex": V * 1j, "single": 1, "empty": []}
    np.savez(path := tmp_path / "a.npz", **arrays)
    for name in arrays:
        refused(path, name, f"{name}.*{name}")
    assert_array_equal(read(path, "dates", labels=True), days)
    hdf5(tmp_path / "a.h5", site=["Köln", "b"])
    assert read(tmp_path / "a.h5", "site", labels=True).tolist() == ["Köln", "b"]
    for engine in ("scipy", "h5netcdf"):
        dataset = xr.Dataset({"site": ("time", ["ab", "c"])}, {"time": days})
        dataset.to_netcdf(path := tmp_path / f"{engine}.nc", engine=engine)
        refused(path, "time", "dates")
        assert_array_equal(read(path, "time", labels=True), days)
        assert read(path, "site", labels=True).tolist() == ["ab", "c"]


def test_netcdf_is_unpacked_and_masked(tmp_path):
    with h5netcdf.File(path := tmp_path / "a.nc", "w") as file:
        file.dimensions = {"x": 1, "time": 2}
        packed = file.create_variable("g/u", ("x", "time"), data=np.int16([[4, -9]]), fillvalue=-9)
        packed.attrs.update(scale_factor=0.5, add_offset=10.0)
        file.create_variable("unwritten", ("time",), data=np.float32([1, 9.96921e36]))
        file.create_variable("v", ("time",), data=np.float32([1e20, 2])).attrs["missing_value"] = (
            1e20
        )
        time = file.create_variable("time", ("time",), data=[0, 59])
        time.attrs.update(units="days since 2000-01-01", calendar="360_day")
    assert ArrayInfo("g/u", (1, 2), "int16", ("x", "time")) in list_arrays(path)
    assert_array_equal(read(path, "g/u", "time"), [[12], [nan]])
    assert_array_equal(read(path, "unwritten"), [1, nan])
    assert_array_equal(read(path, "v"), [nan, 2])
    assert_array_equal(read(path, "time", labels=True), [0, 59])
    refused(path, "v", "no dimension 'x'", "x")


def test_hdf5_has_groups_dimension_names_and_fill_values(tmp_path):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        u = file.create_dataset("run/u", (1, 3), "i4", fillvalue=-999)
        u[0, :2] = 0, 7
        u.dims[1].label = "case"
        file["alias"], file["broken"] = h5py.SoftLink("/run/u"), h5py.SoftLink("/absent")
    for name in ("run/u", "alias"):
        assert_array_equal(read(path, name, "case"), [[0], [7], [nan]])


@pytest.mark.parametrize("write", [matlab_5, matlab_73])
def test_both_matlab_formats_agree(write, tmp_path):
    sites = np.array(["ab", "c"], object)
    write(path := tmp_path / "a.mat", s={"u": U}, column=V[:, None], z=V * 1j, sites=sites, c="abc")
    assert_array_equal(read(path, "s/u"), U)
    assert_array_equal(read(path, "column", 1), V, strict=True)
    assert read(path, "sites", labels=True).tolist() == ["ab", "c"]
    refused(path, "z", "complex")
    refused(path, "c", "text")


def test_sparse_matlab_arrays_are_refused(tmp_path):
    matlab_5(tmp_path / "a.mat", u=scipy.sparse.eye(3), s={"u": scipy.sparse.eye(3)})
    for name in ("u", "s/u"):
        refused(tmp_path / "a.mat", name, "sparse")


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        ("\ufeffx;y\r\n1,5;2\r\n;\r\n\r\n#N/A;3\r\n", [1.5, nan]),
        ("sep=;\nx\n1,5\n2\n", [1.5, 2]),
        ("Run 3, May;;\n\n; x ;y;\n0;1,5;a;\n1;2;b;\n", [1.5, 2]),
        ("Made by,me\n\nx,y\n1,2\n", [1]),
        ("x;Load, kW\n1,5;2,5\n", [1.5]),
        ('x,note\n1,"a;b\n\nc"\n2,5" disc\n', [1, 2]),
        ("x;y\n1.234,5;1\n2.000;2\n", [1234.5, 2000]),
        ('x,y\n"1,234.5",1\n"2,000",2\n', [1234.5, 2000]),
        ("x;y\n1\u00a0234,5;1\n\u22122;2\n", [1234.5, -2]),
        ("x;y\n1,234;0,5\n", [1.234]),
        ("x\ty\n1.234\t1\n", [1.234]),
        ("x,y\n1.234,1\n987,1\n", [1.234, 987]),
        ("x;y\n1.5;2,5\n", [1.5]),
        ("# x y\n 1.5e0   2\n-3 4\n", [1.5, -3]),
        ("x,y\nTRUE,1\n,2\nfalse,3\n", [1, nan, 0]),
        ('x\n1\n""\n2\n\n', [1, nan, 2]),
        ("Title\n\nx\n1\n", [1]),
        ("x,y,y\n1,2,3\n", [1]),
        ("day,x\nMon,\nTue,1\nWed,\n", [nan, 1, nan]),
        ("kind,x\nmean,1\nmax,2\nmean,4\n", [1, 2, 4]),
    ],
)
def test_tables_read_as_they_were_meant(table, text, truth):
    assert_array_equal(read(table(text), "x"), truth)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('x,y\n"1,234",1\n"2,500",0.5\n', "'1,234'.*line 2.*thousands"),
        ("x;y\n1.234;1\n", "thousands"),
        ("x;y\n1,234;1\n", "thousands"),
        ("x;y\n1.234;0,5\n", "thousands"),
        ("x;rank\n1.234;1.\n", "thousands"),
        ("x\ty\n1.234\t1\n987\t2\n", "thousands"),
        ("x;y\n1,5;1\n1.234;2\n", "line 3.*thousands"),
        ("x;y\n1,5;1\n2.5;2\n", "decimal mark"),
        ("x\n1,5\n2,5\n", "decimal commas"),
        ("x\n1\n2,5\n", "decimal commas"),
        ("x,y,\n1,2,\n1,5,2\n", "line 3"),
        ("x\n1\n\n2\n", "blank line 3"),
        ("x\n\n1\n", "blank line 2"),
        ("x,y\n1,2\n3", "line 3.*truncated"),
        ("x,y\n1,2\n3,", "line 3.*truncated"),
        ('x,y\n1,2\n3,"a', "quotation mark on line 3"),
        ("x,x\n1,2\n", "several columns"),
        ("1,2\n3,4\n", "header"),
        ("x,y\n", "no rows"),
        (",,\n\n", "blank"),
        ("x,y\n,kg\n1,2\n3,4\n", "line 2.*units"),
        ("day,x\na,1\nb,2\nTotal,3\n", "summary.*line 4"),
        ("day,x\na,1\nb,2\nc,4\nSumme,7\n", "totals.*line 5"),
        ("day,x\na,1\nb,2\n,\nSource: us,\n", "line 5.*notes"),
        ('T\n\nx,y\n1,"a\nb"\n\n<0.1,c\n2,d\n', "'<0.1' in column 'x' on line 7"),
        ("x,Größe\n1,2\n".encode("cp1252"), "UTF-8"),
        ("x,y\n1,2\n".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_doubtful_tables_are_refused_by_cause(table, text, cause):
    refused(table(text), "x", cause)


def test_columns_have_types_and_labels_stay_distinct(table):
    path = table("site,part,n,on\n a ,1.1,1,TRUE\nNA,1.10,1,FALSE\n")
    assert [info.dtype for info in list_arrays(path)] == ["text", "float64", "float64", "bool"]
    found = read_arrays([path], ["site", "part", "n"], labels=True)
    assert [a.tolist() for a in found.values()] == [["a", "NA"], ["1.1", "1.10"], [1, 1]]


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.floats(allow_infinity=False), st.text('ab ,;\t"\n', max_size=4)),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from([",.", ",,", ";,", ";.", "\t.", "\t,"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "NA", "NaN", "#N/A"]),
    st.sets(st.sampled_from(["bom", "title", "blank", "index", "trailing", "quoted", "stated"])),
)
def test_a_saved_table_reads_back_exactly(table, rows, style, newline, missing, habits):
    (separator, mark), text = style, io.StringIO()
    rows = [(0.25, "a"), *rows]  # shows the decimal mark
    cells = [["x", " note ", "n"]]
    cells += [[missing if x != x else repr(x).replace(".", mark), s, "7"] for x, s in rows]
    if "index" in habits:
        cells = [[str(i or ""), *row] for i, row in enumerate(cells)]
    if "blank" in habits:
        cells[2:2] = [[], [""] * 3]
    if "title" in habits:
        cells[:0] = [["Results, 2024", "", ""], []]
    cells = [[*row, ""] if "trailing" in habits else row for row in cells]
    text.write("\ufeff" * ("bom" in habits) + f"sep={separator}\n" * ("stated" in habits))
    quoting = csv.QUOTE_ALL if "quoted" in habits else csv.QUOTE_MINIMAL
    csv.writer(text, delimiter=separator, lineterminator="\n", quoting=quoting).writerows(cells)
    path = table(text.getvalue().replace("\n", newline))
    assert_array_equal(read(path, "x"), [x for x, _ in rows])


@settings(max_examples=150)
@given(
    st.lists(st.integers(-(10**7), 10**7) | st.integers(0, 9999), min_size=1, max_size=3),
    st.integers(0, 3),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_grouped_thousands_are_read_right_or_refused(table, units, decimals, marks):
    truth = [unit / 10**decimals for unit in units]
    cells = [f"{x:,.{decimals}f}".translate(str.maketrans(",.", marks)) for x in truth]
    try:
        assert (
            read(table("x;y\n" + "".join(f"{cell};a\n" for cell in cells)), "x").tolist() == truth
        )
    except ValueError as error:
        assert "thousands" in str(error) and decimals in (0, 3)


@settings(max_examples=300)
@given(st.text('x1,;.\t"\n #', max_size=25))
def test_any_text_is_read_or_refused_with_its_own_cause(table, text):
    try:
        read(table("x" + text), "x")
    except ValueError as error:
        assert "not a .csv file" not in str(error) and "\n" not in str(error)


def test_unwritable_places_are_refused_and_nothing_is_left(tmp_path):
    (old := tmp_path / "old.npz").write_text("earlier")
    check_writable(tmp_path / "new" / "folder" / "a.npz", False)
    check_writable(old, True)
    causes = {old: "exists", tmp_path: "folder", f"{tmp_path}/new/": "folder"}
    causes |= dict.fromkeys([old / "a.npz", tmp_path / "new" / ("a" * 300)], "cannot be written")
    for path, cause in causes.items():
        with pytest.raises(OSError, match=cause):
            check_writable(path, False)
    with pytest.raises(KeyboardInterrupt), replacing(old) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    with pytest.raises(ValueError, match=r"\.npz or \.nc"):
        check_draws_path("draws.csv")
    with pytest.raises(ValueError, match="share"):
        write_draws(old, {"u": U, "v": U[1:]})
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "earlier"


def test_draws_open_in_numpy_and_xarray(tmp_path):
    arrays = {"file": U, "run/v": U[..., 0].astype("f2"), "draw": U > 0}
    write_draws(tmp_path / "a.NPZ", arrays)
    write_draws(tmp_path / "a.nc", arrays)
    with np.load(tmp_path / "a.NPZ") as npz, xr.open_dataset(tmp_path / "a.nc") as nc:
        assert nc["file"].dims == ("draw", "example", "file_dim_0") and nc["draw_"].dtype == bool
        for name, renamed in zip(arrays, ("file", "run_v", "draw_"), strict=True):
            assert_array_equal(npz[name], arrays[name], strict=True)
            assert_array_equal(nc[renamed], arrays[name])


@pytest.mark.parametrize("name", ["a.npz", "a.nc"])
def test_big_draws_are_written_and_listed_without_a_copy(name, tmp_path):
    big = np.ones((100, 100, 1000)).transpose(1, 0, 2)
    tracemalloc.start()
    write_draws(tmp_path / name, {"v": big})
    (info,), peak = list_arrays(tmp_path / name), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert info.shape == big.shape and peak < 0.6 * big.nbytes
