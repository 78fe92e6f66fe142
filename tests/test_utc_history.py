"""The UTC history on disk: its writer, its reader, and exports that carry it."""

from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.history.utc_writer import UtcWriter
from phcsyncd.utc.period import Period
from phcsyncd.utc.reading import Standing, State, Terms


def test_what_is_written_is_read(tmp_path):
    writer, s = UtcWriter(str(tmp_path)), Standing("chrony", State.SYNCHRONISED, "a", 2)
    ps = [
        Period("b", i * 10**10, 10**10, i * 10**10, (i + 1) * 10**10, s, 9, Terms(1, 2))
        for i in range(20000)
    ]
    for p in ps[:-1]:
        writer.append(p)
    writer.keep_open(ps[-2]._replace(length_ns=5))
    writer.keep_open(ps[-1])
    said = []
    h = UtcHistory(tmp_path, said.append)
    assert list(h.periods()) == ps
    assert list(h.periods(10**11 + 1, 10**11 + 2)) == [ps[10]]
    assert (h.span(), h.boots(), said) == ((0, 2 * 10**14), {"b"}, [])
