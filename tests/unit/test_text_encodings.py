"""Tables and config files give the same values in every encoding that users save them in."""

import io
import json

import pytest

from phcsyncd.daemon.config.load import load_config
from phcsyncd.errors import Error
from phcsyncd.formats.input_file import CHUNK_BYTES, InputFile
from phcsyncd.formats.registry import recognise
from phcsyncd.formats.text_encoding import decode_text
from tests.support.converting import convert, expand_placeholders

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
BOM = "\ufeff"
#: Each encoding that is read, with the BOM that it is saved with.
SAVED_AS = [("", "utf-8"), ("", "cp1252"), *((BOM, name) for name in ["utf-8", *WIDE])]
#: Statistical detectors misread several of these, in UTF-8 or in Windows-1252.
SHORT_TEXTS = ["Zürich", "é", "µs", "€ ä", "°C", "±5", "ÄÖÜ", "½", "“a” b", "…", " Ã", "a\x1bé"]


def notes_in(data):
    """Convert a table to JSON Lines, and return its column `note`."""
    return [json.loads(row)["note"] for row in convert(data, "ts", writer=".jsonl").splitlines()]


@pytest.mark.parametrize(("bom", "encoding"), SAVED_AS)
def test_short_texts_are_decoded_correctly_in_every_encoding(bom, encoding):
    assert [decode_text((bom + text).encode(encoding)).text for text in SHORT_TEXTS] == SHORT_TEXTS


def test_a_byte_that_windows_1252_lacks_is_latin_1():
    assert decode_text(b"\x81\xe9").text == "\x81é"


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf", b"\xff\xfe\0\0"])
def test_an_empty_text_logs_nothing(data, caplog):
    assert (decode_text(data).text, caplog.text) == ("", "")


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize("text", ["", "a", "€", "😀"])
def test_a_bom_is_found_whatever_follows_it(encoding, text):
    file = InputFile(io.BytesIO((BOM + text).encode(encoding)), "file")
    assert file.encoding == (encoding, BOM.encode(encoding))
    assert file.decode(b"".join(file.lines())) == text


@pytest.mark.parametrize(("bom", "encoding"), SAVED_AS)
def test_a_table_keeps_its_bytes_and_its_cells_are_read(bom, encoding):
    data = expand_placeholders(f"{bom}ts,note\n@,Zürich €\n").encode(encoding)
    assert convert(data, "ts") == expand_placeholders(f"{bom}ts,note,NEW\n@,Zürich €,OK\n").encode(
        encoding
    )
    assert notes_in(data) == ["Zürich €"]
    assert notes_in(expand_placeholders(bom + '{"ts":@,"note":"µs"}\n').encode(encoding)) == ["µs"]


def test_a_table_may_mix_utf_8_and_windows_1252():
    row = expand_placeholders("@,Zürich\n")
    assert notes_in(b"ts,note\n" + row.encode() + row.encode("cp1252")) == ["Zürich"] * 2


def test_a_cell_that_begins_like_a_bom_is_not_taken_for_one():
    assert notes_in(expand_placeholders("ts,note\n@,ÿþab\n").encode("cp1252")) == ["ÿþab"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_character_beyond_ascii_may_come_after_a_megabyte(encoding):
    text = (
        expand_placeholders("ts,note\n")
        + expand_placeholders(f"@,{'a' * 1000}\n") * 1100
        + expand_placeholders("@,é\n")
    )
    assert notes_in(text.encode(encoding))[-1] == "é"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("padding", ["", "a"])
def test_the_first_chunk_may_end_inside_a_character(encoding, padding):
    note = padding + "😀" * (CHUNK_BYTES // 4)
    assert notes_in(expand_placeholders(f"ts,note\n@,{note}\n").encode(encoding)) == [note]


@pytest.mark.parametrize("encoding", WIDE)
def test_wide_text_without_a_bom_is_refused(encoding, tmp_path):
    with pytest.raises(Error, match="save it as UTF-8"):
        recognise(InputFile(io.BytesIO("stamp\n5\n".encode(encoding)), "file"))
    (path := tmp_path / "config.toml").write_text('host = "a"\n', encoding)
    with pytest.raises(Error, match="save it as UTF-8"):
        load_config(str(path))


@pytest.mark.parametrize(("bom", "encoding"), SAVED_AS)
def test_a_config_is_read_in_every_encoding(bom, encoding, tmp_path):
    (path := tmp_path / "config.toml").write_text(f'{bom}# 5 µs\r\nhost = "a"\r\n', encoding)
    assert load_config(str(path)).host == "a"
    path.write_text(f'{bom}"größe" = 1\n', encoding)
    with pytest.raises(Error, match="unknown key `größe`"):
        load_config(str(path))
