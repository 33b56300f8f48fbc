"""A rank's step as a page, whole."""

from collections.abc import Sequence
from pathlib import Path

from hyper_parallel.tasks.inspect.rows import ShownRow, ShownSample
from hyper_parallel.tasks.inspect.text import Stretch
from hyper_parallel.tasks.report.page import Html, image, join, tag, write_page

_STYLE = """
h2 { border-top: 1px solid #e3e7ec; padding-top: 16px; margin-top: 28px }
h2 span { font-size: 15px; font-weight: normal; margin-left: 12px }
.facts { margin: 0 }
.note { margin: 12px 0 }
.bar { display: flex; gap: 1px; height: 10px; margin: 8px 0 16px }
.bar * { background: #0072b2 }
.bar :nth-child(even) { background: #56b4e9 }
.bar .padding { background: #e3e7ec }
.sample { margin: 0 0 16px }
.place { font-size: 13px; margin: 0 0 4px }
.place .quiet { margin-left: 12px; white-space: nowrap }
.text { font: 13px/1.6 ui-monospace, monospace; white-space: pre-wrap; background: #f6f8fa; color: #5b6675;
        padding: 8px 12px; max-height: 32em; overflow: auto; unicode-bidi: isolate }
mark { background: #d5f2e3; color: #10201a; border-bottom: 1px solid #009e73 }
.label { background: #f7e3ef; color: #7a2a57; border-radius: 4px; padding: 1px 6px; font-family: system-ui, sans-serif }
figure { margin: 0 0 6px; font-size: 13px }
figure img { margin-right: 4px; border: 1px solid #e3e7ec }
"""


def write_step_page(path: Path, title: str, facts: Sequence[str], notes: Sequence[str], rows: list[ShownRow]) -> None:
    write_page(
        path,
        title,
        (tag("p", fact, class_="facts") for fact in facts),
        tag("p", "Targets are ", tag("mark", "marked like this"), ".", class_="facts"),
        (tag("p", note, class_="note") for note in notes),
        map(_row, rows),
        style=_STYLE,
    )


def _row(row: ShownRow) -> Html:
    parts = [tag("span", style=f"flex:{len(each.ids)}", title=each.origin) for each in row.samples if len(each.ids)]
    padding = tag("span", style=f"flex:{row.padding}", title="padding", class_="padding") if row.padding else ""
    heading = tag("h2", f"Row {row.number}", " ", tag("span", row.counts, class_="quiet"))
    return join(heading, tag("div", parts, padding, class_="bar"), map(_sample, row.samples))


def _sample(sample: ShownSample) -> Html:
    place = tag("p", tag("bdi", str(sample.origin)), " ", tag("span", sample.counts, class_="quiet"), class_="place")
    figures = (
        tag(
            "figure",
            (image(picture, "image/jpeg", medium.label) for picture in medium.pictures),
            tag("figcaption", medium.label, class_="quiet"),
        )
        for medium in sample.media
    )
    text = tag("div", map(_stretch, sample.stretches), class_="text") if sample.stretches else ""
    return tag("div", place, figures, text, class_="sample")


def _stretch(stretch: Stretch) -> Html:
    content = tag("span", stretch.text, class_="label") if stretch.is_label else join(stretch.text)
    return tag("mark", content) if stretch.is_target else content
