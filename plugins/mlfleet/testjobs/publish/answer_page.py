"""The report of a comparison or a search, as one HTML page that loads nothing. Everything here is pure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from mlfleet.core.identity import Owner
from mlfleet.testjobs.cause.difference import Difference, Standing
from mlfleet.testjobs.cause.model import Blame, Compared, Found, Search, Sides
from mlfleet.testjobs.model import Result, RunSettings
from mlfleet.testjobs.publish import report
from mlfleet.testjobs.publish.charts import Dot, Scale

#: Of the SVG's view box. The values' labels lie to the left of the plot, and the builds' names below it.
WIDTH, HEIGHT = 640, 230
LEFT, RIGHT, TOP, BOTTOM = 70, 620, 26, 196
_LONGEST_LABEL = 40

#: What one test was asked, its result, and its answer.
Answered = tuple[Sides | Search, Result, Compared | Found]


@dataclass
class Picture:
    title: str
    #: What the top and the bottom of the plot stand for.
    ends: tuple[str, str]
    dots: list[Dot] = field(default_factory=list)
    #: Each is where it starts, where it ends, and its height.
    levels: list[tuple[float, float, float]] = field(default_factory=list)
    #: Each is a place along the bottom, its text, and the text's anchor.
    labels: list[tuple[float, str, str]] = field(default_factory=list)
    broken: list[tuple[float, str]] = field(default_factory=list)
    #: The place of the first bad build, its name, and the name's anchor.
    step: tuple[float, str, str] | None = None


def render(run: Owner, settings: RunSettings, asked: Sequence[Answered], spending: report.Spending) -> str:
    sections = [
        (inquiry, result, answer, *_heading(answer), _pictures(inquiry, answer)) for inquiry, result, answer in asked
    ]
    tones = [tone for *_, tone, _ in sections]
    tone = next(each for each in ("failed", "infrastructure-failed", "passed") if each in tones)
    frame = {"width": WIDTH, "height": HEIGHT, "left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM}
    return report.template("answer.html").render(
        run=run,
        settings=settings,
        heading=sections[tones.index(tone)][3],
        tone=tone,
        sections=sections,
        spending=spending,
        frame=frame,
    )


def _heading(answer: Compared | Found) -> tuple[str, str]:
    """Return a few words, and the name of their colour."""
    if isinstance(answer, Compared) and answer.standing is not Standing.UNDECIDED:
        return f"The new side is {answer.standing}", "passed" if answer.is_success else "failed"
    if isinstance(answer, Found) and answer.is_success:
        return f"{answer.first_bad} did it" if answer.answer is Blame.CULPRIT else answer.answer.capitalize(), "failed"
    return "Undecided", "infrastructure-failed"


def _pictures(inquiry: Sides | Search, answer: Compared | Found) -> list[Picture]:
    if isinstance(inquiry, Sides) and isinstance(answer, Compared):
        return [_two_sides(inquiry, each) for each in answer.differences if each.base or each.new]
    if isinstance(inquiry, Search) and isinstance(answer, Found) and answer.values:
        return [_by_build(inquiry, answer)]
    return []


def _two_sides(sides: Sides, found: Difference) -> Picture:
    scale = Scale([*found.base, *found.new], TOP, BOTTOM)
    picture, span = Picture(f"{found.name}: {found.standing}", _ends(scale)), (RIGHT - LEFT) / 2
    for start, label, values in ((LEFT, sides.base, found.base), (LEFT + span, sides.new, found.new)):
        bad = start > LEFT and found.standing is Standing.WORSE
        for place, value in enumerate(values, 1):
            x = start + span * (0.15 + 0.7 * place / (len(values) + 1))
            picture.dots.append(Dot(round(x, 1), scale.y(value), f"{label}, job {place}: {value:.6g}", bad))
        picture.levels += [(start + 0.15 * span, start + 0.85 * span, scale.y(median(values)))] if values else []
        picture.labels.append((start + span / 2, label[:_LONGEST_LABEL], "middle"))
    return picture


def _by_build(search: Search, found: Found) -> Picture:
    def x(build: float) -> float:
        return round(LEFT + 8 + (RIGHT - LEFT - 16) * build / (len(search.builds) - 1), 1)

    scale = Scale([value for _, value in found.values] if found.metric else [-1, 0], TOP, BOTTOM)
    names = [name[:_LONGEST_LABEL] for name in search.builds]
    first_bad = search.builds.index(found.first_bad) if found.first_bad in search.builds else None
    ends = _ends(scale) if found.metric else ("passed", "failed")
    picture = Picture(f"{found.metric or 'Passes and failures'} by build", ends)
    for build, value in found.values:
        said = f"{value:.6g}" if found.metric else "failed" if value else "passed"
        bad = build >= first_bad if first_bad is not None else bool(value and not found.metric)
        picture.dots.append(Dot(x(build), scale.y(value if found.metric else -value), f"{names[build]}: {said}", bad))
    picture.labels = [(LEFT, names[0], "start"), (RIGHT, names[-1], "end")]
    picture.broken = [(x(build), names[build]) for build in found.broken]
    if first_bad is not None:
        picture.step = (x(first_bad - 0.5), names[first_bad], "start" if first_bad < len(names) / 2 else "end")
        for start, end, side in ((LEFT, picture.step[0], False), (picture.step[0], RIGHT, True)):
            if found.metric and (values := [value for build, value in found.values if (build >= first_bad) == side]):
                picture.levels.append((start, end, scale.y(median(values))))
    return picture


def _ends(scale: Scale) -> tuple[str, str]:
    return report.number(scale.highest, 4), report.number(scale.lowest, 4)
