import csv
import decimal
import io
import random

import pytest

from aiorun import DataLossError, Dataset, InvalidArgumentError

ROWS = [{"id": "01", "note": "a, b; c"}, {"id": "2", "note": ""}]


@pytest.mark.parametrize(
    "text",
    [
        'id,note\n01,"a, b; c"\n2,\n',
        'id;note\n01;"a, b; c"\n2;\n',
        "id\tnote\n01\ta, b; c\n2\t\n",
        '"id"|"note"\n"01"|"a, b; c"\n"2"|""\n',
        'id, note\n01, "a, b; c"\n2, \n',
        'sep=;\nid;note\n01;"a, b; c"\n2;\n',
        '"",""\n"id","note"\n"01","a, b; c"\n"2",""\n',
        "|\n\xa0\nid|note\n01|a, b; c\n2|\n",
        ',,,\nid,note,,\n01,"a, b; c",,\n,,,\n2,,,\n,,,\n',
    ],
)
def test_dialects_read_alike_and_values_stay_strings(write, text):
    assert list(Dataset.read_csv(write(text))) == ROWS


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("", {}, []),
        ("a,b\n", {}, []),
        ('word\nword\n"x,y"\n', {}, [{"word": "word"}, {"word": "x,y"}]),
        ("a\nx;y\n", {"delimiter": ","}, [{"a": "x;y"}]),
        ("a;b, c\n1;2\n", {}, [{"a": "1", "b, c": "2"}]),
        (",a\n0,x\n", {}, [{"": "0", "a": "x"}]),
        ("1;2\n", {"names": ["a", "b"]}, [{"a": "1", "b": "2"}]),
        ("Sales, 2024\n\na;b\n1;2\n", {"skip_lines": 1}, [{"a": "1", "b": "2"}]),
        ("a,b\n,\n\n", {"skip_blank": False}, [{"a": "", "b": ""}]),
        (
            ",\n1,2\n",
            {"names": ["a", "b"], "skip_blank": False},
            [{"a": "", "b": ""}, {"a": "1", "b": "2"}],
        ),
        ("sep=;\n\n1;2\n", {"names": ["a", "b"]}, [{"a": "1", "b": "2"}]),
        ("a\n\n1\n", {"skip_blank": False}, [{"a": ""}, {"a": "1"}]),
        ('a\tb\n"x" y\t"z\n', {"quoted": False}, [{"a": '"x" y', "b": '"z'}]),
        ('"a\n}",b\n1,2\n', {}, [{"a\n}": "1", "b": "2"}]),
    ],
)
def test_headers(write, text, options, expected):
    assert list(Dataset.read_csv(write(text), **options)) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Sales report\na;b\n1;2\n", "line 1: .*skip_lines="),
        ("Sales report,,\n,,\na,b,c\n1,2,3\n", "line 1: .*skip_lines="),
        ("\na,b,a\n1,2,3\n", "line 2: more than one column is named 'a'"),
        ("a,,,b\n1,,,2\n", "line 1: more than one column has no name"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "line 1: .*a spreadsheet: export it"),
        ("a,b;c\n1,2;3\n", "line 1: the delimiter could be ',' or ';'"),
        ('{"a": "x"}\n{"a": "y"}\n', "line 1: this is JSON.*read_jsonl"),
        ('{"a": 1, "b": 2}\n', "line 1: this is JSON.*read_jsonl"),
        ('"a"x,b\n1,2\n', "line 1: the header's quotes are broken"),
        ("é,b\n1,2\n".encode("cp1252"), "line 1: the bytes are not valid utf-8"),
        ('a,b\n1,"2\n3,4\n', "line 2: a quote is left open"),
        ('a,b\n1,"2\n3,"4"\n5,6\n', "line 2: the quotes are broken"),
    ],
)
async def test_an_ambiguous_or_broken_file_gives_one_error_and_no_rows(write, entries, text, cause):
    dataset = Dataset.read_csv(write(text))
    with pytest.raises(DataLossError, match=f"data, {cause}"):
        await dataset.to_list()
    assert len(await entries(dataset)) == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"1", "the row has 1 fields"),
        (b"1,2,", "the row has 3 fields"),
        (b"a,b", "the header appears again"),
        (b'1,"2"x', "the quotes are broken"),
        (b"1,\xe9", "the bytes are not valid utf-8"),
        (b"1.5,x", "cannot convert '1.5' in column 'a'"),
    ],
)
async def test_a_bad_row_is_an_error_in_its_place(write, assert_resumes, row, cause):
    path = write(b'a,b\n0,"x\ny"\n\n' + row + b"\n9,z\n")
    first, error, last = await assert_resumes(Dataset.read_csv(path, types={"a": int}))
    assert (first, last) == ({"a": 0, "b": "x\ny"}, {"a": 9, "b": "z"})
    assert f"{path}, line 5: {cause}" in error


async def test_a_later_file_that_lacks_the_header_is_not_misread(write, tmp_path, assert_resumes):
    for name, text in enumerate(["", "a,b\n1,2\n", "b,c\n3,4\n", "5,6\n7,8\n"]):
        write(text, f"{name}.csv")
    *rows, error = await assert_resumes(Dataset.read_csv(tmp_path))
    assert rows == [{"a": "1", "b": "2"}, {"b": "3", "c": "4"}]
    assert "3.csv, line 1: the columns ['5', '6'] include none of" in error
    assert await assert_resumes(Dataset.read_csv(tmp_path).shard(3, 2)) == [error]


def test_files_whose_headers_nearly_match_are_each_read_by_their_own(write):
    texts = ["a,b\n1,2\n", "a,b\n3,4", "a,bc\n5,6\n", "a,b,c\r\n7,8,9\r\n", "a;b\n0;0\n"]
    paths = [write(text, str(name)) for name, text in enumerate(texts)]
    assert ["".join([*row, *row.values()]) for row in Dataset.read_csv(paths)] == [
        *("ab12", "ab34", "abc56", "abc789", "ab00")
    ]


def test_types(write):
    path = write("n,ok,price,s\n1,False,0.10,\n,yes,2,x\n")
    assert list(Dataset.read_csv(path, types={"n": int, "ok": bool, "price": decimal.Decimal})) == [
        {"n": 1, "ok": False, "price": decimal.Decimal("0.10"), "s": ""},
        {"n": None, "ok": True, "price": 2, "s": "x"},
    ]
    with pytest.raises(DataLossError, match="types names 'N'"):
        list(Dataset.read_csv(path, types={"N": int}))
    with pytest.raises(KeyError) as caught:
        list(Dataset.read_csv(path, types={"s": {}.__getitem__}))
    assert f"while converting column 's' of {path}, line 3" in caught.value.__notes__


async def test_rows_that_span_blocks_read_and_resume(write, assert_resumes):
    rng = random.Random(0)
    rows = [{"id": str(i), "text": "".join(rng.choices('é,"\n\r ', k=i % 23))} for i in range(60)]
    writer = csv.DictWriter(text := io.StringIO(), ["id", "text"])
    writer.writeheader()
    writer.writerows(rows)
    dataset = Dataset.read_csv(write(text.getvalue()), max_record_bytes=60)
    assert await assert_resumes(dataset, step=3) == rows


async def test_a_large_field_is_held_to_our_limit_alone(write, entries):
    value, limit = "line\n" * 200_000, csv.field_size_limit()
    path = write(f'a,b\n0,x\n1,"{value}"\n2,y\n')
    assert [row["b"] for row in await Dataset.read_csv(path).to_list()] == ["x", value, "y"]
    assert csv.field_size_limit() == limit < len(value)
    first, error = await entries(Dataset.read_csv(path, max_record_bytes=1000))
    assert first == {"a": "0", "b": "x"}
    assert "line 3: a quote may be left open, as the row is over 1,000 bytes" in error


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": ";;"},
        {"names": "ab"},
        {"names": ["a", "a"]},
        {"types": int},
        {"sep": ";"},
        {"types": {"a": "int"}},
    ],
)
def test_bad_options_are_refused_where_they_are_passed(options):
    with pytest.raises((InvalidArgumentError, TypeError), match=next(iter(options))):
        Dataset.read_csv("absent", **options)
