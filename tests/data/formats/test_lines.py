import io
import json
import random

import pytest

from aiorun import DataLossError, Dataset, InvalidArgumentError

SAVED_AS = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-32 big-endian": lambda text: ("\ufeff" + text).encode("utf-32-be"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, form):
    save = SAVED_AS[form]
    assert list(Dataset.read_lines(write(save("Zoë\n a\u2028b\f \n")))) == ["Zoë", " a\u2028b\f "]
    assert list(Dataset.read_jsonl(write(save('{"a": "é"}\n [1] \n')))) == [{"a": "é"}, [1]]
    assert list(Dataset.read_csv(write(save("a,b\né,2\n")))) == [{"a": "é", "b": "2"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "gb18030"])
async def test_lines_match_pythons_wherever_chunks_and_shards_are_cut(write, entries, encoding):
    rng = random.Random(0)
    for _ in range(12):
        # In UTF-16, the last two letters put a line feed's bytes across a character boundary.
        words = ["".join(rng.choices("aé\u0a0d\u0100", k=rng.randrange(4))) for _ in range(25)]
        text = "".join(word + rng.choice(["\n", "\r\n", "\r"]) for word in words) + "end"
        expected = [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]
        path, count = write(text.encode(encoding)), rng.randint(1, 4)
        options = {
            "encoding": encoding,
            "skip_blank": False,
            "max_record_bytes": rng.randint(12, 30),
        }
        shards = [Dataset.read_lines(path, **options).shard(count, i) for i in range(count)]
        assert [line for shard in shards for line in await entries(shard)] == expected


async def test_bad_bytes_cost_only_their_line(write, assert_resumes):
    path = write("a\n\nZoë\nb\n".encode("cp1252"))
    first, error, last = await assert_resumes(Dataset.read_lines(path))
    assert (first, last) == ("a", "b")
    assert f"{path}, line 3: the bytes are not valid utf-8" in error
    assert await Dataset.read_lines(path, encoding="cp1252").to_list() == ["a", "Zoë", "b"]


def test_utf16_without_a_mark_is_not_misread(write):
    with pytest.raises(DataLossError, match=r"line 1: .*encoding='utf-16-le'"):
        list(Dataset.read_lines(write("ab\n".encode("utf-16-le"))))
    with pytest.raises(DataLossError, match="no byte-order mark"):
        list(Dataset.read_csv(write("a\n1\n".encode("utf-16-be")), encoding="utf-16"))
    assert list(Dataset.read_lines(write(""), encoding="utf-16")) == []


def test_files_that_were_joined_with_their_byte_order_marks(write):
    assert list(Dataset.read_jsonl(write("\ufeff1\n\ufeff2\n"))) == [1, 2]
    assert list(Dataset.read_csv(write("\ufeff\ufeffa\n1\n"))) == [{"a": "1"}]
    with pytest.raises(DataLossError, match="line 3: the header appears again"):
        list(Dataset.read_csv(write('\ufeff"a",b\n1,2\n' * 2)))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
async def test_a_long_line_is_refused_at_the_limit(write, entries, end):
    paths = [write(end.join(["ab", "x" * 10, "y" * 11, "z"])), write("next", "other")]
    *before, error, after = await entries(Dataset.read_lines(paths, max_record_bytes=10))
    assert (before, after) == (["ab", "x" * 10], "next")
    assert f"ResourceExhaustedError: {paths[0]}, line 3: the line is over 10 bytes" in error


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"a": 1', "column 8"),
        ("  1 2", "Extra data at column 4"),
        ("[1,", "Expecting value"),
        ("[", "one JSON document"),
        ("nope", "Expecting value at column 1"),
        ("[" * 100_000, "cannot read this JSON"),
    ],
    ids=range(6),
)
async def test_bad_json_is_an_error_in_its_place(write, assert_resumes, line, cause):
    path = write(f"null\n\n{line}\n2\n")
    first, error, last = await assert_resumes(Dataset.read_jsonl(path))
    assert (first, last) == (None, 2)
    assert f"{path}, line 3: " in error
    assert cause in error


async def test_resume_across_blocks_keeps_line_numbers(write, assert_resumes):
    rows = [{"id": i, "text": "é" * 2000} for i in range(60)]
    path = write("".join(json.dumps(row) + "\n" for row in rows) + '{"cut')
    *found, error = await assert_resumes(Dataset.read_jsonl(path), step=7)
    assert found == rows
    assert "line 61" in error


@pytest.mark.parametrize(
    "options",
    [{"encoding": "hex"}, {"compression": "rar"}, {"max_record_bytes": 0}],
)
def test_bad_options_are_refused_where_they_are_passed(options):
    with pytest.raises(InvalidArgumentError):
        Dataset.read_lines("absent", **options)
