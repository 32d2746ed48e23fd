"""Named columns from text, as spreadsheets save it. What has two readings is refused."""

import csv
import io
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .formats import ArrayInfo, Entry, Refusal

_SAMPLE_ROWS = 200
_MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "<NA>"])
_TRUTH = {"true": 1.0, "false": 0.0}
_OTHER = {".": ",", ",": "."}
# By decimal mark: a number without, and one with, thousands separators.
_PLAIN = {
    mark: re.compile(
        rf"[+-]?((\d+([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|inf(inity)?)", re.I | re.A
    )
    for mark in _OTHER
}
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other} '])\d{{3}}(\1\d{{3}})*([{mark}]\d*)?", re.A)
    for mark, other in _OTHER.items()
}
_TWO_READINGS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_TYPOGRAPHY = str.maketrans("\u2212\u00a0\u202f\u2009\u2019", "-   '")
_SUMMARY = re.compile(r"((grand|sub)[ -]?)?(totals?|sum|mean|average|median)\s*(:|\(.*\))?", re.I)


class _Row(NamedTuple):
    line: int  # the first and the last, counted from 1
    end: int
    cells: list[str]


def open_table(path: Path, stack: ExitStack) -> Iterator[Entry]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = file.readlines()
    except UnicodeDecodeError as error:
        raise Refusal("is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8').") from error
    if any("\0" in line for line in lines):
        raise Refusal("is damaged or not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    table = _Table(lines)
    for column, name in enumerate(table.names):
        if name:
            info = ArrayInfo(name, (len(table.lines),), table.dtype(column))
            yield info, partial(table.read, column)


class _Table:
    """pandas pads short rows in silence, so the csv module checks the layout before it reads."""

    def __init__(self, lines: list[str]) -> None:
        self.separator, lines = _separator(lines)
        sample = _sample(lines, self.separator)
        self.header, self.numeric = _header(sample)
        self.names = [" ".join(cell.split()) for cell in self.header.cells]
        self.names = self.names[: _reach(self.names)]
        self.names[0] = re.sub(r"^# +", "", self.names[0])  # as np.savetxt writes it
        self.lines, self.body = self._checked_body(lines)
        cells = (cell for row in sample if row.line > self.header.line for cell in row.cells)
        self.marks = _proven_marks(map(_tidy, cells))
        self.mark = "," if self.marks == {","} and self.separator != "," else "."
        self.parsed = self._parse(decimal=self.mark, na_values=_MISSING, low_memory=False)
        self._check_ends(lines)

    def _checked_body(self, lines: list[str]) -> tuple[list[int], bytes]:
        """The line of each row, and the rows' text."""
        width, length, starts, kept, gap = len(self.names), 0, list[int](), [], 0
        for line, end, cells in _records(lines, self.separator, self.header.end):
            # pandas writes the missing value of a lone column as "".
            if not "".join(cells).strip() and (width > 1 or lines[line - 1].strip() != '""'):
                gap = gap or line
                continue
            if width == 1 and gap:
                raise Refusal(
                    f"has one column and a blank line {gap}, which may be a missing value. "
                    "Write NA there, or delete the line."
                )
            length, gap = length or max(len(cells), width), 0
            if len(cells) != length or (length > width and "".join(cells[width:]).strip()):
                raise self._ragged(line, len(cells))
            starts.append(line)
            kept += lines[line - 1 : end]
        if not starts:
            raise Refusal(f"has no rows below line {self.header.line}. Save it with its data.")
        if length == width and kept[-1].endswith(self.separator):
            raise Refusal(
                f"stops after a separator on line {starts[-1]}, so it may be truncated. "
                "Copy it again, or write NA if the last value is missing."
            )
        return starts, "".join(kept).encode()

    def _ragged(self, line: int, count: int) -> Refusal:
        remedy = "Give every column a name and every row as many cells, with nothing below the rows"
        if count < len(self.names):
            remedy = "Complete or delete that line, or copy the file again if it is truncated"
        elif self.separator == ",":
            remedy += "; for decimal commas, use semicolons between cells and a first line 'sep=;'"
        return Refusal(
            f"has {count} cell(s) on line {line} for the {len(self.names)} column(s) named on "
            f"line {self.header.line}. {remedy}."
        )

    def _check_ends(self, lines: list[str]) -> None:
        """Refuse units, notes and totals, even if the columns that show them are not asked for."""
        for line in dict.fromkeys([self.lines[0], *self.lines[-3:]]):
            cells = [_tidy(c) for c in next(_records(lines, self.separator, line - 1))[2]]
            text = [j for j, cell in enumerate(cells) if cell not in _MISSING]
            apart = line > self.lines[0] and not lines[line - 2].strip(self.separator + " \n")
            note = self.numeric and apart and text == [0]
            if not any(map(_is_value, cells)) and (note or self.numeric.intersection(text)):
                j = min(self.numeric.intersection(text), default=0)
                raise Refusal(
                    f"has {cells[j][:40]!r} in column {self.names[j]!r} on line {line}, and no "
                    "number in that row. Correct it, or delete a row of units or notes."
                )
            for j in text if line in self.lines[1:][-3:] else ():
                # A word that recurs in its column is a category.
                if _SUMMARY.fullmatch(cells[j]) and self._cells(j).count(cells[j]) == 1:
                    raise Refusal(
                        f"has a summary row, {cells[j]!r}, on line {line}. Delete or rename it."
                    )
        numbers = self.parsed.select_dtypes("number").to_numpy(float)
        numbers = numbers[:, np.isfinite(numbers[-1])]
        above = np.nan_to_num(numbers[:-1], posinf=0, neginf=0)
        with np.errstate(all="ignore"):
            summed = np.allclose(above.sum(0), numbers[-1], rtol=1e-4, atol=0)
        if (
            summed
            and (
                (np.count_nonzero(above, 0) > 2) & (abs(numbers[-1]) > abs(above).max(0, initial=0))
            ).any()
        ):
            raise Refusal(
                f"ends with the totals of its columns on line {self.lines[-1]}. "
                "Delete that row, or move it up if it is an example."
            )

    def _parse(self, **options: Any) -> Any:
        import pandas

        return pandas.read_csv(
            io.BytesIO(self.body),
            sep=self.separator,
            header=None,
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            **options,
        )

    @cached_property
    def _text(self) -> Any:
        return self._parse(dtype=object, na_filter=False)

    def _cells(self, column: int) -> list[str]:
        return [_tidy(cell) for cell in self._text[column].to_numpy()]

    def dtype(self, column: int) -> str:
        if self.parsed[column].dtype.kind in "iuf":
            return "float64"
        with suppress(Refusal):
            if all(
                _is_value(c) or c in _MISSING
                for c in map(_tidy, map(str, self.parsed[column].dropna()))
            ):
                return self._numbers(column).dtype.name
        return "text"

    def read(self, column: int, labels: bool) -> np.ndarray:
        if not labels:
            return self._numbers(column)
        cells = self._cells(column)
        with suppress(Refusal):
            numbers = self._numbers(column)
            # As numbers, the labels 1.1 and 1.10 would be one group.
            if len(np.unique(numbers[~np.isnan(numbers)])) == len(set(cells) - _MISSING):
                return numbers
        return np.array(cells)

    def _numbers(self, column: int) -> np.ndarray:
        parsed = self.parsed[column]
        settled = self.marks == {self.mark} or (self.separator == "," and "," not in self.marks)
        if parsed.dtype.kind in "iub" or (parsed.dtype.kind == "f" and settled):
            return parsed.to_numpy(bool if parsed.dtype.kind == "b" else float, copy=True)
        cells = self._cells(column)
        present = [cell for cell in dict.fromkeys(cells) if cell not in _MISSING]

        def refusal(cell: str, reason: str) -> Refusal:
            where = f"column {self.names[column]!r} on line {self.lines[cells.index(cell)]}"
            return Refusal(f"has {cell[:40]!r} in {where}, which {reason}.")

        if present and all(cell.lower() in _TRUTH for cell in present):
            values = np.array([_TRUTH.get(cell.lower(), np.nan) for cell in cells])
            return values if np.isnan(values).any() else values.astype(bool)
        for cell in present:
            if not _marks(cell):
                raise refusal(cell, "is not a number. Write a plain number, or NA if it is missing")
        proven = _proven_marks(present)
        mark = min(proven, default=self.mark)
        for cell in present:
            if mark not in _marks(cell):
                raise refusal(cell, "has another decimal mark than other cells. Use only one")
        doubtful = [cell for cell in present if _TWO_READINGS.fullmatch(cell)]
        if doubtful and not proven:
            mark = "," if "," in doubtful[0] else "."
            # Without semicolons a point is a decimal mark, unless it stands out as in 987, 1.234.
            usual = mark == "." and self.separator != ";" and not self.marks
            usual &= self.separator == "," or len(doubtful) == len(present)
            if usual or self.marks == {mark}:
                doubtful = [cell for cell in doubtful if mark not in cell]
        elif any(_OTHER[mark] in c and not _TWO_READINGS.fullmatch(c) for c in present):
            doubtful = []  # a cell such as 1.234,5 shows that this column groups thousands
        else:
            doubtful = [cell for cell in doubtful if mark not in cell]
        if doubtful:
            raise refusal(
                doubtful[0],
                "may have a decimal mark or a thousands separator. "
                "Save it without thousands separators, or with other than three decimals",
            )
        plain = str.maketrans(mark, ".", _OTHER[mark] + " '")
        return np.array([np.nan if c in _MISSING else float(c.translate(plain)) for c in cells])


def _records(
    lines: list[str], separator: str, skip: int = 0, strict: bool = True
) -> Iterator[tuple[int, int, list[str]]]:
    rest = islice(lines, skip, None)
    reader, end = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=strict), skip
    try:
        for cells in reader:
            line, end = end + 1, skip + reader.line_num
            yield line, end, cells
    except csv.Error as error:
        if strict:
            raise Refusal(
                f"has a quotation mark on line {end + 1} that does not close its cell. "
                "Correct it, or copy the file again if it is truncated."
            ) from error


def _sample(lines: list[str], separator: str) -> list[_Row]:
    records = _records(lines, separator, strict=False)
    rows = (_Row(line, end, [_tidy(cell) for cell in cells]) for line, end, cells in records)
    return list(islice((row for row in rows if any(row.cells)), _SAMPLE_ROWS))


def _separator(lines: list[str]) -> tuple[str, list[str]]:
    """The separator that gives a header and most digits in numbers, and the lines to split."""

    def merit(separator: str) -> tuple[bool, int, int]:
        rows = [row.cells for row in _sample(lines, separator)]
        width = statistics.mode(len(cells) for cells in rows[::-1] or [[]])
        rows = [cells for cells in rows if len(cells) > 1]
        headed = any(len(cells) == width and not any(map(_is_value, cells)) for cells in rows)
        return headed, sum(len(c) for cells in rows for c in cells if _is_value(c)), len(rows)

    if stated := re.match(r'"?sep=([^"\n])"?[,;\t]*$', "".join(lines[:1]), re.I):
        return stated[1], ["\n", *lines[1:]]
    merits = {separator: merit(separator) for separator in "\t;|,"}
    best = max(merits, key=merits.__getitem__)
    last = next((line for line in reversed(lines) if line.strip()), "")
    if not set(last) & set(merits) and sum(map(_is_value, last.split())) > 1:
        # Tabs stand for runs of spaces, and a comment's "#" stays in its first cell.
        rows = ("\t".join(line.split()).replace("#\t", "# ", 1) + "\n" for line in lines)
        return "\t", list(rows)
    return best if merits[best][2] else ",", lines


def _header(sample: list[_Row]) -> tuple[_Row, set[int]]:
    """The fullest row above the data, and the columns that mostly hold numbers."""
    if not sample:
        raise Refusal("has only blank rows. Save it with its data.")
    tail = sample[len(sample) // 2 :]
    counts = Counter(j for row in tail for j, cell in enumerate(row.cells) if _is_value(cell))
    numeric = {j for j, count in counts.items() if 2 * count > len(tail)} or set(counts)

    def is_data(cells: list[str]) -> bool:
        shown = [cells[j] if j < len(cells) else "absent" for j in numeric]
        return any(map(_is_value, shown)) and all(_is_value(c) or c in _MISSING for c in shown)

    first = next((i for i, row in enumerate(sample) if is_data(row.cells)), None)
    if first == 0:
        raise Refusal(
            f"has numbers on line {sample[0].line}, where the header should be. "
            "Add a first row that names each column with a word."
        )
    above = sample[:first]
    length = len(sample[first or -1].cells)

    def merit(i: int) -> tuple[bool, int, int]:
        cells = above[i].cells
        # A title may be set off by blank lines, but a row of units is not. An index has no name.
        blank_lines = above[i].line - i if first else 0
        return _reach(cells) <= length, sum(map(bool, cells[1:])), blank_lines

    return above[max(range(len(above)), key=merit)], numeric


def _reach(cells: list[str]) -> int:
    return max(j + 1 for j, cell in enumerate(cells) if cell)


def _tidy(cell: str) -> str:
    return (cell if cell.isascii() else cell.translate(_TYPOGRAPHY)).strip()


def _marks(cell: str) -> list[str]:
    """The decimal marks under which ``cell`` is a number."""
    return [
        mark for mark in _OTHER if _PLAIN[mark].fullmatch(cell) or _GROUPED[mark].fullmatch(cell)
    ]


def _proven_marks(cells: Iterable[str]) -> set[str]:
    found = (_marks(cell.removesuffix(".")) for cell in cells)  # "3." may be an ordinal
    return {marks[0] for marks in found if len(marks) == 1}


def _is_value(cell: str) -> bool:
    return bool(_marks(cell)) or cell.lower() in _TRUTH
