import json

import nbformat
import pytest

from repro.batch import grids, jobs, notebooks

CELL = 'version: str = ""\nsize = 1\nrate = 0.5\nshape: tuple[int, ...] = (1, 2)\nfast = False\nfree = None'
ROWS = [{"version": "9.10", "size": 4, "shape": [1, 16]}, {"version": "9.1", "shape": [2, 8]}]


@pytest.fixture
def plan(tmp_path):
    cell = nbformat.v4.new_code_cell(CELL, metadata={"tags": ["parameters"]})
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), tmp_path / "n.ipynb")

    def planned(name=None, content=b"", given=()):
        if name:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [
            o.parameters
            for o in jobs.plan([str(tmp_path / "n.ipynb")], given, name and tmp_path / name, tmp_path / "out")
        ]

    return planned


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("g.csv", 'version,size,shape\n9.10,4,"1,16"\n9.1,,"2,8"'),
        ("g.CSV", "\ufeffsep=;\r\nversion; size ;shape;\r\n9.10;4.0;1,16;\r\n;;;\r\n9.1;;(2, 8);\r\n\r\n"),
        ("g.tsv", "version\tsize\tshape\r9.10\t4\t1,16\r9.1\t\t[2,8]\r"),
        ("g.yaml", "- {version: 9.10, size: 4, shape: [1, 16]}\n- {version: 9.1, shape: '2,8'}"),
        ("g.csv", "Version,SIZE,Shape\n9.10,4,1x16\n9.1,,2 × 8"),
        ("g.csv", "Sweep of size, shape\n\nversion;size;shape\n9.10;4;1 16\n9.1;;(2X8)"),
        ("g.csv", 'Shape,,\n"By me, today",,\nversion,size,shape\n9.10,4,1x16\n9.1,,2x8'),
        ("g.csv", 'version,size,shape\n# old, "big" ones\n9.10,4,1x16\n#9.2,1,2\n"# a, b",,\n9.1,,2x8'),
        ("g.csv", "# version,size,shape,rate\nversion,size,shape\n9.10,4,1x16\n9.1,,2x8"),
        ("g.csv", "# version,size,shape\n9.10,4,1x16\n9.1,,2x8"),
        ("g.csv", '#,version,size,shape,#Remarks\n1,9.10,4,1x16,"a\n#b"\n2,9.1,,2x8,'),
        ("g.csv", "version,size,shape\n9.10,4,1x16\nversion,size,shape\n9.1,,2x8"),
        ("g.yaml", "- {VERSION: 9.10, size: 4, shape: 1x16, rate: ~}\n- {version: 9.1, size: , shape: 2x8}"),
    ],
)
@pytest.mark.filterwarnings("ignore:grid rows")
def test_a_grid_reads_the_same_however_it_was_saved(plan, name, content):
    assert json.dumps(plan(name, content)) == json.dumps(ROWS)


def test_a_parameter_is_found_whatever_its_annotation_value_or_comment(tmp_path):
    """``papermill.inspect_notebook`` misses all but the last of these."""
    source = 'a: tuple[int, ...] = ()\nb: int | None = None\nc = 1  # 0 = off\nd = "x=1"\n%time f()\ne = g()'
    cell = nbformat.v4.new_code_cell(source, metadata={"tags": ["parameters"]})
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), path := tmp_path / "n.ipynb")
    assert notebooks.find(str(path)).parameters == {"a": list, "b": int, "c": int, "d": str, "e": None}


def test_lists_of_values_multiply(plan):
    got = plan("g.yml", "version: [9.10, 9.20]\nshape: [3, 4]\nfast: [yes, FALSE]", [("free", "9.10")])
    assert got == [
        {"version": v, "shape": [3, 4], "fast": f, "free": "9.10"}
        for v in ("9.10", "9.20")
        for f in (True, False)
    ]


def test_a_null_keeps_the_default_and_quoted_text_stays_text(plan):
    got = plan("g.yaml", "version: [null, 'null', '']\nsize:\nrate: ~\nshape: [1x16, NULL]")
    assert got == [
        {**version, **shape}
        for version in ({}, {"version": "null"}, {"version": ""})
        for shape in ({"shape": [1, 16]}, {})
    ]


def test_a_row_that_starts_with_a_hash_is_a_comment_unless_it_is_quoted_or_a_numbered_label(plan):
    with pytest.warns(UserWarning, match="rows that start with # are left out"):
        got = plan("g.csv", 'version,size\n"#red",1\n#2 run,2\n#blue,3')
        assert plan("g.csv", "size,rate\n#2,1\n3,1") == [{"size": 3, "rate": 1.0}]
    assert got == [{"version": "#red", "size": 1}, {"version": "#2 run", "size": 2}]


LAUGHS = "&a [x,x,x]," + ",".join(
    f"&{b} [{f'*{a},' * 9}]" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.csv", "size,Remarks\n1,slow", r"parameter 'Remarks'.*\n.*column out, start its name with #"),
        ("g.csv", "version,size\n9.1,4\nTotal,4", "row 3 starts with 'Total'.*start it with #"),
        ("g.csv", "size,SIZE\n1,2", "'size' is given twice"),
        ("g.csv", "size\n4.000", "no thousands separator"),
        ("g.csv", "size\n" + "1\n" * 400_000, "more than 1,000 jobs"),
        ("g.csv", f'shape\n"{LAUGHS}"', "parameter shape is .*alias"),
        ("g.csv", "shape\n" + "[" * 600 + "]" * 600, "nested more than 16 deep"),
        ("g.csv", "shape\n" + "1," * 20_000, "more than 10,000 values"),
        ("g.yaml", f"shape: '{LAUGHS}'", "alias"),
        ("g.yaml", "shape: " + "[" * 600 + "]" * 600, "nested more than 16 deep"),
        ("g.yaml", "shape: [" + "1," * 500_000 + "]", "more than 100,000 values"),
        ("g.yaml", "size: 1\n---\nsize: 2", "several documents"),
        ("g.csv", "verison\n1", "unknown parameter 'verison'; did you mean 'version'"),
        ("g.csv", "size\n1.5", "parameter size is '1.5'; expected a whole number"),
        ("g.csv", "rate;size\n0,5;1", "expected a number such as 0.5"),
        ("g.csv", "size,shape\n1,2,3", "row 2 has '3' under no name"),
        ("g.csv", "size,size\n1,2", "'size' is given twice"),
        ("g.csv", "size\n", "holds no job"),
        ("g.csv", b"version\n\xe9", "not UTF-8"),
        ("g.tsv", "size\n1".encode("utf-16"), "not UTF-8; save the file as UTF-8"),
        ("g.yaml", "size: 1\nsize: 2", "'size' is given twice"),
        ("g.yaml", "size: &a [1]\nrate: *a", "alias"),
        ("g.yaml", "fast: maybe", "true or false"),
        (
            "g.yaml",
            "".join(f"{n}: {list(range(999))}\n" for n in ("size", "rate", "free")),
            "997,002,999 jobs; the limit is 1,000",
        ),
        ("g.xlsx", "", "expected one of .csv"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_grid_is_refused_with_its_cause(plan, name, content, message):
    with pytest.raises(ValueError, match=message):
        plan(name, content)


def test_a_header_of_very_many_names_is_read_in_one_pass(tmp_path):
    path = tmp_path / "wide.csv"
    path.write_text(",".join(f"p{n}" for n in range(120_000)) + ",p119999\n")
    with pytest.raises(ValueError, match="'p119999' is given twice"):
        grids.read(path, {f"p{n}": None for n in range(120_000)})
