"""Writes an audit as one HTML page, for `history audit --report`.

The page has no script and makes no request. It is built as a tree of `ElementTree` elements, and
that library writes it, so every name and path is escaped as text. Each host's section is written
as soon as it is built, which keeps a fleet's page out of memory.
"""

import datetime
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO
from xml.etree.ElementTree import Element, tostring

from phcsyncd import __version__
from phcsyncd.convert.outputs import Outputs
from phcsyncd.errors import OptionError, format_names, printable
from phcsyncd.history.catalogue import History
from phcsyncd.history.day_log import EPOCH_DATE
from phcsyncd.history.runs import Warn
from phcsyncd.reports import audit_plot, audit_words
from phcsyncd.reports.audit import AuditReport, HostAudit, audit_hosts
from phcsyncd.reports.audit_inputs import InputHash, InputHasher
from phcsyncd.reports.audit_style import STYLE
from phcsyncd.reports.audit_time import VERDICTS, TimeCounter, Totals, share_millionths
from phcsyncd.reports.figures import kind_of
from phcsyncd.reports.hours import Schedule, local_time
from phcsyncd.reports.selection import Selection
from phcsyncd.units import format_bound, format_elapsed
from phcsyncd.utc.registry import assumptions

Content = Element | str

_TITLE = "Audit of the clock's bound to UTC"
#: Up to this many days get a row each. More are shown as a calendar.
_MOST_DAY_ROWS = 31
#: The marks in a calendar differ in shape, so that they survive printing without colour.
_MARKS = {"within": "✓", "breach": "B", "unwatched": "U"}
_NOTICE = (
    "This report is evidence, and not proof of compliance with any rule. It shows how far each "
    "host's system clock may have been from UTC, as its time daemon vouched for it and under the "
    "assumptions below. A timestamp adds its own error to that. The input files, and this page, "
    "can be edited. The SHA-256 hashes at the end show that the inputs are unchanged only if they "
    "are compared with hashes that were kept elsewhere when the files were made."
)
_DEFINITIONS = {
    "Bound": "The most by which the system clock may have differed from UTC. The true error is "
    "usually smaller. The history keeps the widest bound of about every 10 s, so a breach may be "
    "listed as that much longer than it was.",
    "Within": "The clock was watched, and its bound was at most the limit. Shares round down.",
    "Breach": "The clock was watched, and its bound was over the limit or there was none. There is "
    "none while the time daemon is not synchronised (unknown), or follows only the host's own "
    "clock (local).",
    "Unwatched": "Nothing shows what the bound was. Such time never counts as within the limit.",
    "Times": "They are as the host's clock showed them. Lengths are measured by a clock that is "
    "never stepped. Time that is not within the limit also counts on the day, and in the hours, in "
    "which that clock places it, so a step can't hide it.",
    "Terms": "A bound is the sum of the measured offset, the dispersion (the reference's error "
    "and drift), the delay of the network, the distance from a NIC's clock (phc), moves of the "
    "clock that the time daemon has yet to see (unseen), and extra.",
}
_EXTRA = (
    "The extra term is not measured. It is the operator's own statement of further error, and one "
    "second while a leap second may be smeared."
)
_HASHES = (
    "Each line has a SHA-256, the number of bytes that it covers, and the file. These are the "
    "bytes that were audited. A running daemon adds to today's files, so check those with "
    "“head -c BYTES FILE | sha256sum”. It rewrites open.phcu every second, so only an export can "
    "be checked in full later."
)


def audit_with_page(
    selection: Selection,
    limit_ns: int,
    schedule: Schedule,
    path: str,
    corruption: dict[str, None],
    warn: Warn,
) -> AuditReport:
    """Audit like `audit_hosts`, and write the page. Reports of corruption are added as keys."""
    history = History(selection.paths, lambda _: None)
    outputs, hasher = Outputs(history.files()), InputHasher(history)
    outputs.reserve(path, "--report")
    if kind_of(path) not in ("html", "htm"):
        raise OptionError("--report must end in .html; for a PDF, print that page from a browser")
    with outputs.open(path, "--report") as out:
        report = audit_hosts(
            selection, limit_ns, schedule, corruption.setdefault, warn, history, hasher
        )
        hashes = hasher.finish(report.hosts if selection.names else None)
        _Page(report, schedule).write(out, hashes, list(corruption))
    return report


def _tag(name: str, *contents: Content, style: str = "", **attributes: str) -> Element:
    """Return an element. Strings become its text, and `style` is its class."""
    element = Element(name, attributes | ({"class": style} if style else {}))
    for content in contents:
        if isinstance(content, Element):
            element.append(content)
            continue
        text = content if content.isprintable() else printable(content)
        if len(element):
            element[-1].tail = (element[-1].tail or "") + text
        else:
            element.text = (element.text or "") + text
    return element


def _table(style: str, headings: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    head = _tag("thead", _tag("tr", *(_tag("th", text) for text in headings)))
    body = _tag("tbody", *(_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows))
    return _tag("table", head, body, style=style)


def _facts(facts: dict[str, str]) -> Element:
    """Return a list of names and values, without those whose value is empty."""
    pairs = ((_tag("dt", name), _tag("dd", text)) for name, text in facts.items() if text)
    return _tag("dl", *itertools.chain.from_iterable(pairs))


def _sentences(texts: Iterable[str]) -> Element:
    """Return a list of our own sentences, in which backquotes mark the names of settings."""

    def parts(text: str) -> Iterator[Content]:
        return (_tag("code", part) if n % 2 else part for n, part in enumerate(text.split("`")))

    return _tag("ul", *(_tag("li", *parts(text)) for text in texts))


def _heading(title: str, host_audit: HostAudit) -> Element:
    """Return a heading that names its host, since it may be printed on a later sheet."""
    return _tag("h3", title, " ", _tag("span", _name(host_audit), style="quiet"))


def _badge(verdict: str) -> Element:
    return _tag("b", verdict.title(), style=f"badge {verdict}")


def _mark(totals: Totals | None) -> Element:
    """Return a day's cell in a calendar."""
    return _tag("td", _MARKS[totals.verdict], style=totals.verdict) if totals else _tag("td", "·")


def _calendar(headings: Iterable[str], rows: Iterable[tuple[Content, list[Element]]]) -> Element:
    head = _tag("thead", _tag("tr", _tag("th"), *(_tag("th", text) for text in headings)))
    body = _tag("tbody", *(_tag("tr", _tag("th", name), *cells) for name, cells in rows))
    key = "✓ within   B breach   U unwatched   · no time was audited"
    return _tag("table", _tag("caption", key), head, body, style="calendar")


def _date(day: int) -> datetime.date:
    return EPOCH_DATE + datetime.timedelta(days=day)


def _day_headings(days: Iterable[int]) -> Iterator[str]:
    """Yield each day's number, and its month as well if that is new."""
    for _, (first, *others) in itertools.groupby(map(_date, days), lambda date: date.month):
        yield f"{first:%-d %b}"
        yield from (str(date.day) for date in others)


def _length(length_ns: int) -> str:
    return format_elapsed(length_ns) if length_ns else "-"


def _name(host_audit: HostAudit) -> str:
    return host_audit.host.name or "(no host named)"


def _days(host_audit: HostAudit) -> dict[int, Totals]:
    return host_audit.counter.days if host_audit.counter else {}


class _Page:
    """Builds the sections of one report's page."""

    def __init__(self, report: AuditReport, schedule: Schedule) -> None:
        self._report, self._hours, self._zone = report, schedule.hours, schedule.zone
        #: The hosts with the worst verdicts come first. A host's place here is its anchor.
        self._audits = sorted(report.audits, key=lambda each: VERDICTS.index(each.audit.verdict))

    def write(self, out: BinaryIO, hashes: Sequence[InputHash], damage: Sequence[str]) -> None:
        """Write the whole page."""
        names = format_names([_name(each) for each in self._report.audits], 3)
        style = Element("style")
        style.text = STYLE
        policy = "default-src 'none'; style-src 'unsafe-inline'"
        head = _tag(
            "head",
            _tag("meta", charset="utf-8"),
            Element("meta", {"http-equiv": "Content-Security-Policy", "content": policy}),
            Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
            _tag("title", f"{_TITLE}: {names}"),
            style,
        )
        sections = itertools.chain(
            [_tag("header", *self._summary(damage))],
            (
                _tag("section", *self._host(each), style="host", id=f"host-{number}")
                for number, each in enumerate(self._audits)
            ),
            [
                _tag("section", *self._assumptions(), id="assumptions"),
                _tag("section", _tag("h2", "How to read this report"), _facts(_DEFINITIONS)),
                _tag("section", *_inputs(hashes), id="inputs"),
            ],
        )
        out.write(b'<!DOCTYPE html>\n<html lang="en">\n' + _html(head) + b"<body>\n")
        out.writelines(map(_html, sections))
        out.write(b"</body>\n</html>\n")

    def _time(self, time_ns: int | None) -> str:
        """Return a time to the millisecond in the page's zone, with that zone's abbreviation."""
        if time_ns is None:
            return "-"
        time = local_time(self._zone, time_ns)
        return f"{time:%Y-%m-%d %H:%M:%S}.{time.microsecond // 1000:03} {time:%Z}"

    def _summary(self, damage: Sequence[str]) -> Iterator[Element]:
        """Yield the verdict, what was asked for, the notice, and a fleet's overview."""
        report, selection, is_fleet = self._report, self._report.selection, len(self._audits) > 1
        sentence = audit_words.verdict_text(self._audits[0].audit, bool(self._hours))
        if is_fleet:
            sentence = audit_words.verdict_counts(self._audits)
        yield _tag("h1", _TITLE)
        yield _tag("p", _badge(report.verdict), " ", sentence, style=f"verdict {report.verdict}")
        starts_ns = [ns for each in self._audits if (ns := each.audit.since_ns) is not None]
        ends_ns = [ns for each in self._audits if (ns := each.audit.until_ns) is not None]
        since, until = (
            self._time(min(starts_ns, default=None)),
            self._time(max(ends_ns, default=None)),
        )
        asked_since, asked_until = (
            default if ns is None else self._time(ns)
            for ns, default in (
                (selection.since_ns, "the start of the records"),
                (selection.until_ns, "the present, or the end of the exports"),
            )
        )
        span, asked = f"{since} to {until}", f"{asked_since} to {asked_until}"
        yield _facts(
            {
                "Host": "" if is_fleet else _name(self._audits[0]),
                "Limit": f"{format_bound(report.limit_ns)} from UTC",
                "Span": span
                + "; some hosts' spans are shorter" * (len({*starts_ns, *ends_ns}) > 2),
                "Asked for": "" if asked == span else f"From {asked}",
                "Hours": "; ".join(map(str, self._hours)) or "All hours of every day",
                "Time zone": f"Days and times are in {self._zone}",
                "Inputs": format_names(selection.paths),
                "Selection": ", ".join(selection.names),
                "Made": f"{self._time(report.made_ns)}, by phcsyncd {__version__}",
            }
        )
        yield _tag("p", _NOTICE, style="notice")
        if is_fleet:
            yield from self._fleet()
        if damage:
            yield _tag("h2", "Damage in the inputs")
            yield _tag("ul", *(_tag("li", text) for text in damage))

    def _fleet(self) -> Iterator[Element]:
        """Yield a row for each host, and their verdicts by day if the days fit across the page."""

        def link(number: int) -> Element:
            return _tag("a", _name(self._audits[number]), href=f"#host-{number}")

        rows: Iterator[list[Content]] = (
            [
                link(number),
                _badge(audit.verdict),
                audit_words.percent(audit.within_millionths),
                format_bound(audit.worst.bound_ns if audit.worst else None),
                *(
                    f"{len(found):,} ({format_elapsed(length_ns)})" if found else "-"
                    for found, length_ns in (
                        (audit.breaches, audit.breach_ns),
                        (audit.unwatched, audit.unwatched_ns),
                    )
                ),
                _tag("span", "see notes" if notes else "", style="quiet"),
            ]
            for number, (_, audit, notes, _) in enumerate(self._audits)
        )
        yield _tag("h2", "Hosts")
        headings = "Host", "Verdict", "Within", "Worst bound", "Breaches", "Unwatched", ""
        yield _table("figures hosts", headings, rows)
        days = sorted(set().union(*map(_days, self._audits)))
        if 0 < len(days) <= _MOST_DAY_ROWS:
            yield _tag(
                "h3", f"Each day from {_date(days[0])} to {_date(days[-1])}, in {self._zone}"
            )
            yield _calendar(
                _day_headings(days),
                (
                    (link(number), [_mark(_days(each).get(day)) for day in days])
                    for number, each in enumerate(self._audits)
                ),
            )

    def _host(self, host_audit: HostAudit) -> Iterator[Element]:
        """Yield all that the page says of one host."""
        host, audit, notes, counter = host_audit
        worst = audit.worst
        facts = {
            "Span": f"{self._time(audit.since_ns)} to {self._time(audit.until_ns)}",
            "Within": f"{audit_words.percent(audit.within_millionths)} of the "
            f"{format_elapsed(audit.length_ns)} audited",
            "Worst bound": f"{audit_words.bound_and_term(worst)}, at {self._time(worst.since_ns)}"
            if worst
            else "None is known",
            "Breaches": f"{len(audit.breaches):,} ({format_elapsed(audit.breach_ns)})"
            if audit.breaches
            else "None",
            "Unwatched": f"{len(audit.unwatched):,} ({format_elapsed(audit.unwatched_ns)})"
            if audit.unwatched
            else "None",
            "Extra term": f"{audit_words.extra_text(audit)}. {_EXTRA}" if audit.extras else "",
        }
        yield _tag(
            "div",
            _tag("h2", host.title, " ", _badge(audit.verdict)),
            _facts(facts),
            *(_tag("p", f"Note: {note}.", style="notice") for note in notes),
            *([self._figure(counter)] if counter and counter.span_ns else []),
            style="together",
        )
        if days := _days(host_audit):
            yield _heading(f"Days in {self._zone}", host_audit)
            yield _day_rows(days) if len(days) <= _MOST_DAY_ROWS else _day_calendar(days)
        breaches = [(each[:3], audit_words.breach_text(each)) for each in audit.breaches]
        yield from self._list(_heading("Breaches", host_audit), "Worst bound", breaches)
        unwatched = [(u[:3], audit_words.UNWATCHED_TEXT[u.reason]) for u in audit.unwatched]
        yield from self._list(_heading("Unwatched time", host_audit), "Why", unwatched)
        if audit.references:
            followed = audit.references.most_common()
            rows = ([name or "-", source, format_elapsed(ns)] for (source, name), ns in followed)
            yield _heading("References followed", host_audit)
            yield _table("references", ["Reference", "Source", "Followed for"], rows)

    def _list(
        self, title: Element, heading: str, entries: Sequence[tuple[tuple[int, int, int], str]]
    ) -> Iterator[Element]:
        """Yield a table of times, if there are any. Each has a start, end, length and text."""
        if entries:
            rows = (
                [self._time(since_ns), self._time(until_ns), format_elapsed(length_ns), text]
                for (since_ns, until_ns, length_ns), text in entries
            )
            yield title
            yield _table("times", ["From", "Until", "Length", heading], rows)

    def _figure(self, counter: TimeCounter) -> Element:
        """Return a host's plot with its key."""
        keys = {
            "bound": "within the limit",
            "breach": "over the limit",
            "unbounded": "no bound",
            "unseen": "unwatched",
        }
        caption = _tag(
            "figcaption",
            *(_tag("span", _tag("i", style=style), text) for style, text in keys.items()),
            _tag("br"),
            f"Each bar is the widest bound in {format_elapsed(counter.column_ns)}.",
            " Time outside the hours is blank." * bool(self._hours),
        )
        return _tag("figure", audit_plot.draw(counter, self._report.limit_ns), caption)

    def _assumptions(self) -> Iterator[Element]:
        """Yield what every bound assumes, and then what each source that was followed adds."""
        sources = sorted({name for each in self._audits for name, _ in each.audit.references})
        general = assumptions("")
        yield _tag("h2", "What the bound assumes")
        yield _sentences(general)
        for source in sources:
            if own := [text for text in assumptions(source) if text not in general]:
                yield _tag("h3", f"With {source}")
                yield _sentences(own)
        if stated := [_name(each) for each in self._audits if each.audit.extras]:
            yield _tag("p", f"{_EXTRA} It was not zero on {format_names(stated)}.")


def _day_rows(days: dict[int, Totals]) -> Element:
    """Return a table with the figures of each day."""
    rows: Iterator[list[Content]] = (
        [
            f"{_date(day):%a %Y-%m-%d}",
            _badge(totals.verdict),
            _length(totals.length_ns),
            audit_words.percent(
                share_millionths(totals.within_ns, totals.length_ns, totals.verdict)
            ),
            format_bound(totals.bound_ns),
            _length(totals.breach_ns),
            _length(totals.unwatched_ns),
        ]
        for day, totals in sorted(days.items())
    )
    headings = "Day", "Verdict", "Audited", "Within", "Worst bound", "In breach", "Unwatched"
    return _table("figures", headings, rows)


def _day_calendar(days: dict[int, Totals]) -> Element:
    """Return a table with a row for each month, and each day's verdict."""

    def cells(first: datetime.date) -> Iterator[Element]:
        start = (first - EPOCH_DATE).days
        for day in range(start, start + 31):
            yield _mark(days.get(day)) if _date(day).month == first.month else _tag("td")

    months = sorted({_date(day).replace(day=1) for day in days})
    return _calendar(map(str, range(1, 32)), ((f"{m:%b %Y}", list(cells(m))) for m in months))


def _inputs(hashes: Sequence[InputHash]) -> Iterator[Element]:
    """Yield the files by folder. Lines of text are far quicker to show than rows of a table."""
    yield _tag("h2", "Inputs")
    yield _tag("p", _HASHES)
    split = sorted((*os.path.split(each.path), each) for each in hashes)
    for folder, files in itertools.groupby(split, lambda each: each[0]):
        lines = Element("pre")
        lines.text = "\n".join(
            f"{each.sha256} {each.size_bytes:>10} {printable(name)}" for _, name, each in files
        )
        yield _tag("div", _tag("h4", os.path.join(folder, "")), lines, style="folder")


def _html(element: Element) -> bytes:
    return tostring(element, encoding="unicode", method="html").encode() + b"\n"
