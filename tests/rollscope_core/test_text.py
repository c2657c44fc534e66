import gzip

import pytest

from rollscope import InputError
from rollscope_core.readers.text import read_text

TEXT = "Café au lait, naïve\n“quoted” for 3 €\n"


def read(tmp_path, data, limit=10_000):
    path = tmp_path / "file"
    path.write_bytes(data)
    return read_text(path, limit_bytes=limit)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_endings_give_the_same_text(tmp_path, encoding, ending):
    assert read(tmp_path, TEXT.replace("\n", ending).encode(encoding)) == TEXT


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Этот фильм был очень хорошим, и мне понравилась игра актёров.\n" * 3, "cp1251"),
        ("この映画はとても面白かったです。もう一度見たいと思います。\n" * 3, "cp932"),
        ("prompt,answer\ndvě a tři,5\n", "cp1250"),
    ],
)
def test_other_windows_code_pages(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding)) == text


def test_gzip_is_detected_by_content(tmp_path):
    assert read(tmp_path, gzip.compress(TEXT.encode("utf-16"))) == TEXT


def test_file_of_exactly_limit_is_read(tmp_path):
    assert read(tmp_path, b"a" * 100, limit=100) == "a" * 100


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a" * 10_001, "limit of 10,000 bytes"),
        (gzip.compress(b"a" * 1_000_000), "limit of 10,000 bytes"),
        (gzip.compress(TEXT.encode())[:-12], "truncated gzip"),
        (bytes(range(256)) * 4, "binary"),
        (b"PK\x03\x04workbook", "Excel"),
    ],
    ids=["large", "gzip bomb", "cut gzip", "binary", "workbook"],
)
def test_refusals_name_the_cause(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, data)


def test_missing_file_and_directory(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_text(tmp_path / "absent", limit_bytes=10)
    with pytest.raises(InputError, match="is a directory"):
        read_text(tmp_path, limit_bytes=10)
